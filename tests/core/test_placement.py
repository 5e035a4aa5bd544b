from random import Random

import pytest
from msgspec.structs import replace

from tepals.core.blocks import Blocks
from tepals.core.placement import Placement
from tepals.core.records import CHOOSING, JOINING, OFFLINE, ONLINE, ServerRecord

QUALITY = 0.75


def server(peer, start, end, state=ONLINE, throughput=100.0, movable=True):
    fixed = {"issued": 0, "expires": 0, "version": "", "model": "", "model_name": "", "dtype": "", "device": ""}
    own = {"peer": peer, "start": start, "end": end, "state": state, "throughput": throughput, "movable": movable}
    return ServerRecord(model_blocks=8, **fixed | own)


def moves(*records, blocks=8):
    placement = Placement(records, blocks)
    movers = [record for record in records if record.state == ONLINE and record.movable]
    wishes = {record.peer: placement.better_span(record, QUALITY) for record in movers}
    return {peer: span for peer, span in wishes.items() if span and placement.is_first_in_line(peer, QUALITY)}


def test_a_newcomer_lifts_the_weakest_blocks_then_the_next_weakest():
    records = [server("a", 0, 3, throughput=300), server("b", 3, 5, throughput=20), server("c", 6, 8, throughput=90)]
    assert Placement([*records, server("new", 0, 3, CHOOSING, 0)], 8).choose("new") == Blocks(3, 6)


def test_joining_servers_count_and_withdrawn_ones_do_not():
    records = [server("a", 0, 4, JOINING, 0), server("b", 4, 8, OFFLINE), server("new", 0, 4, CHOOSING, 0)]
    assert Placement(records, 8).choose("new") == Blocks(4, 8)


def test_servers_that_choose_together_spread_out():
    placement = Placement([server(peer, 0, 2, CHOOSING, 0) for peer in "dbca"], 8)
    assert [placement.choose(peer) for peer in "abcd"] == Blocks(0, 8).split(4)


def test_one_of_several_redundant_servers_closes_a_gap():
    assert moves(server("a", 0, 4, movable=False), server("b", 0, 4), server("c", 0, 4)) == {"b": Blocks(4, 8)}
    assert moves(server("a", 0, 4), server("b", 4, 8, JOINING), server("c", 0, 4)) == {}


@pytest.mark.parametrize(
    ("mover", "left", "right", "moved"),
    [(20, 60, 65, False), (20, 1000, 50, True), (2, 100, 90, False), (2, 100, 80, True)],
)
def test_a_move_needs_a_clear_gain_or_among_many_a_block_well_below_the_average(mover, left, right, moved):
    fixed = server("a", 0, 4, throughput=left, movable=False), server("c", 4, 8, throughput=right, movable=False)
    assert moves(*fixed, server("b", 0, 4, throughput=mover)) == ({"b": Blocks(4, 8)} if moved else {})


def test_a_sole_holder_moves_only_if_the_model_is_broken_and_keeps_its_blocks_covered():
    assert moves(server("a", 0, 4), server("b", 2, 6)) == {"b": Blocks(4, 8)}
    assert moves(server("a", 0, 4), server("b", 2, 6), server("c", 6, 8, throughput=1)) == {}


@pytest.mark.parametrize("seed", range(40))
def test_a_swarm_settles_and_no_move_opens_a_gap(seed):
    rng, records = Random(seed), {}
    for peer in "abcdefgh":
        length = rng.randint(1, 8)
        start = rng.randint(0, 20 - length)
        records[peer] = server(peer, start, start + length, throughput=rng.uniform(10, 500))

    def covered():
        return {block for record in records.values() for block in record.blocks.indices}

    for _ in range(40):
        if not (planned := moves(*records.values(), blocks=20)):
            return
        ((peer, span),), before = planned.items(), covered()
        records[peer] = replace(records[peer], start=span.start, end=span.end)
        assert covered() >= before
    pytest.fail("the swarm kept moving")
