"""Chooses the servers that a session's steps go through."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import NamedTuple, Self

from msgspec import Struct

from tepals.core.blocks import Blocks
from tepals.core.records import ServerRecord

HOP_SECONDS = 0.001  # what a hop costs in frames and wake-ups, even on loopback
TIE = 0.05  # servers whose times differ by less than this fraction are chosen at random
_LONGEST_QUEUE_SECONDS = 100.0
_USUAL_STEPS = 128
_FEW_SERVERS, _HOLDERS_WEIGHED = 48, 4  # in a swarm of more than a few, only each block's best holders are weighed
_MOST_TIMES_USUAL = 8.0  # caps a server's weight in `draw_span`, against the median, as it may overstate its speed


class Candidate(Struct, frozen=True):
    """A server's costs, as routing sees them. It is a Struct for speed, since thousands are made for one route."""

    peer: str
    start: int
    end: int
    block_seconds: float
    rtt: float  # between the client and this server
    wait_seconds: float = 0.0  # paid once a step: its queue, its uplink, and any penalty
    next_rtts: Mapping[str, float] = {}  # between this server and others

    @classmethod
    def announced(cls, record: ServerRecord, rtt: float, prompt_tokens: int = 0) -> Self:
        """A server as its record describes it."""
        seconds, wait = 1 / max(record.throughput, 1.0), min(record.queue_seconds, _LONGEST_QUEUE_SECONDS)
        wait += record.upload_seconds + prompt_seconds(record, prompt_tokens)
        return cls(record.peer, record.start, record.end, seconds, rtt, wait, record.next_rtts)


def prompt_seconds(record: ServerRecord, tokens: int) -> float:
    """The time that a prompt takes on the server's uplink, spread over the steps of a usual answer."""
    return tokens * record.upload_seconds / _USUAL_STEPS


@dataclass(frozen=True)
class RemoteSpan:
    """The blocks that one server runs on a route. They may be only part of what it holds."""

    peer_id: str
    start: int
    end: int

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.start, self.end)


class _Path(NamedTuple):
    """A partial route, whose last hop entered `server` at block `start`."""

    seconds: float
    server: Candidate
    start: int
    before: "_Path | None"

    @property
    def seconds_home(self) -> float:
        return self.seconds + self.server.rtt / 2


def fastest_route(candidates: Sequence[Candidate], blocks: Blocks, rng: Random) -> list[RemoteSpan]:
    """The route with the shortest step, or in a large swarm nearly so. The candidates must cover `blocks`."""
    if len(candidates) > _FEW_SERVERS:
        candidates = _shortlist(candidates, blocks, rng)
    return best_route(candidates, blocks, rng)


def _shortlist(candidates: Sequence[Candidate], blocks: Blocks, rng: Random) -> list[Candidate]:
    """The servers that are among the few cheapest holders of some block."""
    first, last, draw = blocks.start, blocks.end, rng.random

    def seconds_a_block(server: Candidate) -> float:
        length = (server.end if server.end < last else last) - (server.start if server.start > first else first)
        fixed = HOP_SECONDS + server.wait_seconds + server.rtt / 2
        return (server.block_seconds + fixed / length) * (1 + TIE * draw()) if length > 0 else math.inf

    chosen = []
    lacking = [(1 << last) - (1 << first)] * _HOLDERS_WEIGHED  # bit sets of the blocks with under 1, 2, … holders
    for server in sorted(candidates, key=seconds_a_block):
        if lacking[-1] & (held := (1 << server.end) - (1 << server.start)):
            chosen.append(server)
            lacking = [fewer | (now & ~held) for fewer, now in zip([0, *lacking], lacking, strict=False)]
        elif not lacking[-1]:
            break
    return chosen


def best_route(candidates: Sequence[Candidate], blocks: Blocks, rng: Random) -> list[RemoteSpan]:
    """The route with the shortest step among all the candidates, by dynamic programming over span boundaries."""
    noise = {server.peer: 1 + TIE * rng.random() for server in candidates}
    links_into: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for server in candidates:
        for peer, rtt in server.next_rtts.items():
            links_into[peer][server.peer] = rtt / 2

    paths: dict[str, _Path] = {}  # the best way to have run the latest block on each of its holders
    # Between the ends of spans nothing changes, so a route gains nothing by changing servers there.
    edges = {blocks.start, blocks.end, *(edge for server in candidates for edge in (server.start, server.end))}
    for block, after in pairwise(sorted(edge for edge in edges if blocks.start <= edge <= blocks.end)):
        ranked = sorted(paths.values(), key=lambda path: path.seconds_home)
        extended = {}
        for server in candidates:
            if not server.start <= block < server.end:
                continue
            seconds, before = _best_arrival(server, paths, ranked, links_into[server.peer])
            best = _Path(seconds + (HOP_SECONDS + server.wait_seconds) * noise[server.peer], server, block, before)
            if server.peer in paths and paths[server.peer].seconds <= best.seconds:
                best = paths[server.peer]
            extended[server.peer] = _Path(
                best.seconds + (after - block) * server.block_seconds * noise[server.peer], *best[1:]
            )
        paths = extended

    route = []
    end = blocks.end
    path: _Path | None = min(paths.values(), key=lambda path: path.seconds_home)
    while path is not None:
        route.append(RemoteSpan(path.server.peer, path.start, end))
        end, path = path.start, path.before
    return route[::-1]


def _best_arrival(
    server: Candidate, paths: Mapping[str, _Path], ranked: Sequence[_Path], links: Mapping[str, float]
) -> tuple[float, _Path | None]:
    """The earliest time at which a step can reach `server` from another, and the path that it comes by."""
    if not paths:
        return server.rtt / 2, None
    arrivals = [(paths[peer].seconds + seconds, paths[peer]) for peer, seconds in links.items() if peer in paths]
    # A link that nobody measured is priced as a trip through the client, so only the best such path matters.
    if unmeasured := next((path for path in ranked if path.server.peer not in links), None):
        arrivals.append((unmeasured.seconds_home + server.rtt / 2, unmeasured))
    return min(arrivals, key=lambda arrival: arrival[0], default=(math.inf, None))


def step_seconds(route: Sequence[RemoteSpan], candidates: Sequence[Candidate]) -> float:
    """The time that `fastest_route` minimises."""
    by_peer = {server.peer: server for server in candidates}
    servers = [by_peer[span.peer_id] for span in route]
    links = sum(a.next_rtts.get(b.peer, a.rtt + b.rtt) for a, b in pairwise(servers))
    work = sum(len(span.blocks) * server.block_seconds for span, server in zip(route, servers, strict=True))
    return work + sum(HOP_SECONDS + s.wait_seconds for s in servers) + (servers[0].rtt + links + servers[-1].rtt) / 2


def draw_span(candidates: Sequence[Candidate], blocks: Blocks, rng: Random) -> RemoteSpan:
    """A holder of the first of `blocks`, drawn in proportion to its speed, with as many of them as it has."""
    holders = [server for server in candidates if server.start <= blocks.start < server.end]
    least = statistics.median_high(holder.block_seconds for holder in holders) / _MOST_TIMES_USUAL
    (server,) = rng.choices(holders, [1 / (max(each.block_seconds, least) + each.wait_seconds) for each in holders])
    return RemoteSpan(server.peer, blocks.start, min(server.end, blocks.end))


def spread_route(candidates: Sequence[Candidate], blocks: Blocks, rng: Random) -> list[RemoteSpan]:
    """A random route, so that many routes spread the load."""
    route = [draw_span(candidates, blocks, rng)]
    while route[-1].end < blocks.end:
        route.append(draw_span(candidates, Blocks(route[-1].end, blocks.end), rng))
    return route


ROUTERS = {"min_latency": fastest_route, "max_throughput": spread_route}
