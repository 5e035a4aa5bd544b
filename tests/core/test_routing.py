import itertools
from collections import Counter
from random import Random

import pytest

from tepals.core.blocks import Blocks
from tepals.core.routing import HOP_SECONDS, TIE, Candidate, best_route, fastest_route, spread_route
from tepals.core.routing import step_seconds as route_seconds

WHOLE = Blocks(0, 5)


def step_seconds(servers):
    """The time of a step in which block i runs on `servers[i]`."""
    hops = [server for server, _ in itertools.groupby(servers)]
    links = [a.next_rtts.get(b.peer, a.rtt + b.rtt) for a, b in itertools.pairwise(hops)]
    travel = (hops[0].rtt + sum(links) + hops[-1].rtt) / 2
    return travel + sum(HOP_SECONDS + hop.wait_seconds for hop in hops) + sum(s.block_seconds for s in servers)


@pytest.mark.parametrize("seed", range(60))
def test_the_route_is_as_fast_as_any(seed):
    rng, servers = Random(seed), {}
    spans = [Blocks(0, 3), Blocks(3, 5), *(Blocks(*sorted(rng.sample(range(6), 2))) for _ in range(4))]
    for name, span in zip("abcdef", spans, strict=True):
        links = {other: rng.uniform(0, 0.5) for other in rng.sample("abcdef", 3) if other != name}
        servers[name] = Candidate(
            name, span.start, span.end, rng.uniform(0, 0.1), rng.uniform(0, 0.2), rng.uniform(0, 0.05), links
        )
    holders = [[server for server in servers.values() if server.start <= block < server.end] for block in WHOLE.indices]

    route = fastest_route(list(servers.values()), WHOLE, rng)
    assert [block for span in route for block in span.blocks.indices] == list(WHOLE.indices)
    assert all(servers[span.peer_id].start <= span.start < span.end <= servers[span.peer_id].end for span in route)
    chosen = [servers[span.peer_id] for span in route for _ in span.blocks.indices]
    assert step_seconds(chosen) <= min(map(step_seconds, itertools.product(*holders))) * (1 + TIE)
    assert route_seconds(route, list(servers.values())) == pytest.approx(step_seconds(chosen))


def test_near_ties_spread_clients_and_clear_losers_get_none():
    servers = [Candidate(name, 0, 5, seconds, 0.01) for name, seconds in (("a", 0.1), ("b", 0.101), ("c", 0.2))]
    chosen = Counter(fastest_route(servers, WHOLE, Random(seed))[0].peer_id for seed in range(200))
    assert chosen["a"] > 40 and chosen["b"] > 40 and chosen["c"] == 0


def test_spread_routes_follow_throughput():
    servers = [Candidate("fast", 0, 5, 0.01, 0.0), Candidate("slow", 0, 5, 0.03, 0.0)]
    chosen = Counter(spread_route(servers, WHOLE, Random(seed))[0].peer_id for seed in range(1000))
    assert 700 < chosen["fast"] < 800


def test_an_overstated_speed_draws_only_so_much_training():
    servers = [Candidate("liar", 0, 5, 1e-9, 0.0), *(Candidate(name, 0, 5, 0.01, 0.0) for name in "abcdefgh")]
    assert Counter(spread_route(servers, WHOLE, Random(seed))[0].peer_id for seed in range(1000))["liar"] < 550


@pytest.mark.parametrize("seed", range(5))
def test_in_a_large_swarm_a_route_is_nearly_the_best_and_finds_a_lone_slow_holder(seed):
    rng, whole, servers = Random(seed), Blocks(0, 81), [Candidate("lone", 80, 81, 9.0, 0.1)]
    for nth in range(300):
        start = min(max(rng.randrange(-10, 80), 0), 76)
        end = min(80, start + rng.randint(4, 24))
        servers.append(Candidate(str(nth), start, end, rng.uniform(0.001, 0.01), rng.uniform(0.01, 0.2)))
    quick, best = (route_seconds(find(servers, whole, rng), servers) - 9 for find in (fastest_route, best_route))
    assert quick < 1.15 * best


def test_blocks_split_evenly_and_report_their_gaps():
    assert Blocks(2, 10).gaps([Blocks(0, 3), Blocks(5, 7), Blocks(6, 7), Blocks(12, 14)]) == [
        Blocks(3, 5),
        Blocks(7, 10),
    ]
    assert Blocks(0, 8).split(3) == [Blocks(0, 2), Blocks(2, 5), Blocks(5, 8)]
    assert Blocks(0, 2).split(3) == [Blocks(0, 1), Blocks(1, 2)]
