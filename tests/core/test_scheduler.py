from random import Random

import pytest

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.fairness import STARVING_SECONDS
from tepals.core.limits import MAX_STEPS_AHEAD, PAGE_TOKENS
from tepals.core.pages import PageLedger
from tepals.core.scheduler import IDLE_SECONDS, REWIND_TOKENS, Job, Scheduler, Window

SPAN = Blocks(0, 4)


def scheduler_with(pages, *lengths, pass_tokens=1000):
    """Sessions, oldest first, each with a first step of that length waiting."""
    scheduler = Scheduler(PageLedger(pages), prefill_tokens=32, pass_tokens=pass_tokens)
    sessions = [scheduler.open(bytes([age]), age, SPAN, 0) for age in range(len(lengths))]
    for session, length in zip(sessions, lengths, strict=True):
        ask(scheduler, session, length)
    return scheduler, sessions


def ask(scheduler, session, length, position=None, rows=1, order=None):
    position = session.length if position is None else position
    scheduler.submit(session, session.next_number, Job(position, rows, length, order, None))


def turn(scheduler, now=1):
    planned = scheduler.plan(now)
    for share in planned.shares:
        scheduler.record(share, now)
    return planned


def sizes(planned):
    return [(share.session.born, share.end - share.start) for share in planned.shares]


def test_a_pass_takes_every_decode_step_and_prompts_take_turns():
    scheduler, _ = scheduler_with(100, 70, 1, 40, 1)
    passes = [sizes(turn(scheduler, now)) for now in range(1, 6)]
    assert passes == [[(0, 32), (1, 1), (3, 1)], [(2, 32)], [(0, 32)], [(2, 8), (0, 6)], []]


def test_a_pass_keeps_within_its_bound_on_tokens_of_both_kinds():
    scheduler, _ = scheduler_with(100, 1, 1, 1, 7, pass_tokens=2)
    assert [sizes(turn(scheduler, now)) for now in (1, 2, 3)] == [[(0, 1), (1, 1)], [(2, 1), (3, 1)], [(3, 2)]]


def test_sliding_blocks_keep_a_bounded_cache_and_a_rewind_past_it_means_a_replay():
    scheduler, (session,) = scheduler_with(100, 32)
    scheduler.window = Window(20, near := PageLedger(9))
    while turn(scheduler).shares and session.length < 1000:
        ask(scheduler, session, 32)
    assert (session.length, scheduler.ledger.free, near.free) == (1024, 36, 3)
    ask(scheduler, session, 1, position=1024 - REWIND_TOKENS)
    assert sizes(turn(scheduler)) == [(0, 1)]
    ask(scheduler, session, 1, position=900)
    assert turn(scheduler).evicted == [session] and (scheduler.ledger.free, near.free) == (100, 9)


def test_sessions_on_other_blocks_get_a_pass_of_their_own():
    scheduler, (_, second) = scheduler_with(100, 1, 1)
    second.blocks = Blocks(2, 4)
    assert [sizes(turn(scheduler)), sizes(turn(scheduler))] == [[(0, 1)], [(1, 1)]]


def test_steps_run_in_the_order_of_their_numbers():
    scheduler, (session,) = scheduler_with(100, 1)
    scheduler.submit(session, 2, Job(2, 1, 1, None, "third"))
    turn(scheduler)
    assert not turn(scheduler).shares
    scheduler.submit(session, 1, Job(1, 1, 1, None, "second"))
    assert [turn(scheduler).shares[0].job.payload for _ in range(2)] == ["second", "third"]
    assert session.has_seen(2) and not session.has_seen(3)
    with pytest.raises(InvalidRequestError, match="ahead"):
        scheduler.submit(session, 3 + MAX_STEPS_AHEAD, Job(3, 1, 1, None, None))


def test_newcomers_queue_and_the_oldest_evicts_the_youngest():
    scheduler, (oldest, middle, youngest, newcomer) = scheduler_with(3, 16, 16, 16, 1)
    assert turn(scheduler).queued == [newcomer]
    turn(scheduler)
    ask(scheduler, oldest, 1)
    planned = turn(scheduler)
    assert (planned.evicted, planned.queued, sizes(planned)) == ([youngest], [], [(0, 1)])
    scheduler.close(middle)
    assert sizes(turn(scheduler)) == [(3, 1)]


def test_an_idle_session_gives_way_to_a_younger_one():
    scheduler, (idle, _) = scheduler_with(1, 1, 1)
    turn(scheduler, now=1)
    assert not turn(scheduler, now=IDLE_SECONDS).shares
    planned = turn(scheduler, now=IDLE_SECONDS + 2)
    assert (planned.evicted, sizes(planned)) == ([idle], [(1, 1)])


def test_a_cancel_skips_the_steps_that_have_not_begun():
    scheduler, (session,) = scheduler_with(100, 40)
    scheduler.submit(session, 1, Job(40, 1, 1, None, "stale"))
    turn(scheduler)
    assert [job.payload for job in scheduler.cancel(session, 3)] == ["stale"] and session.has_seen(2)
    scheduler.submit(session, 3, Job(20, 1, 2, None, "fresh"))
    assert [sizes(turn(scheduler)) for _ in range(3)] == [[(0, 8)], [(0, 2)], []] and session.length == 22


def test_parked_pages_are_shared_count_as_free_and_go_first():
    scheduler, (source, running) = scheduler_with(5, 32, 16)
    turn(scheduler), turn(scheduler)
    source.parked = True
    assert (scheduler.free_pages, scheduler.running) == (4, 1)
    scheduler.inherit(fork := scheduler.open(b"fork", 2, SPAN, 1), source)
    ask(scheduler, fork, 1, position=16)
    turn(scheduler)
    assert fork.table[0][0] == source.table[0][0] and scheduler.ledger.free == 1
    ask(scheduler, running, 32)
    assert turn(scheduler).evicted == [source]


def test_a_peer_that_claims_to_be_oldest_keeps_only_its_share():
    scheduler = Scheduler(PageLedger(8), 1000, 1000)
    for nth in range(8):
        ask(scheduler, scheduler.open(bytes([nth]), 0, SPAN, 0, "greedy"), 16)
    turn(scheduler)
    ask(scheduler, honest := scheduler.open(b"honest", 99, SPAN, 1, "honest"), 64)
    assert len(turn(scheduler).evicted) == 4 and honest.length == 64
    ask(scheduler, again := scheduler.open(b"again", 0, SPAN, 1, "greedy"), 16)
    assert turn(scheduler).queued == [again]


def test_one_huge_old_session_starves_nobody_for_long():
    scheduler = Scheduler(PageLedger(8), 1000, 1000)
    ask(scheduler, hog := scheduler.open(b"hog", 0, SPAN, 0, "greedy"), 120)
    turn(scheduler)
    ask(scheduler, honest := scheduler.open(b"honest", 99, SPAN, 1, "honest"), 16)
    assert turn(scheduler).queued == [honest]
    ask(scheduler, hog, 1)
    later = 2 + STARVING_SECONDS
    assert turn(scheduler, later).evicted == [hog] and honest.length == 16
    ask(scheduler, again := scheduler.open(b"again", 0, SPAN, later, "greedy"), 120)
    assert turn(scheduler, later).queued == [again]


def test_peers_share_the_prefill_equally_however_many_sessions_each_has():
    scheduler = Scheduler(PageLedger(1000), 32, 1000)
    for nth, peer in enumerate(["greedy"] * 20 + ["honest"]):
        ask(scheduler, scheduler.open(bytes([nth]), nth, SPAN, 0, peer), 320)
    assert sum(turn(scheduler, now).shares[0].session.peer == "honest" for now in range(1, 11)) == 5


@pytest.mark.parametrize(
    ("job", "cause"), [({"position": 6}, "gap"), ({"rows": 2}, "2 rows"), ({"order": (1,)}, "outside a batch")]
)
def test_an_impossible_step_ends_its_session_alone(job, cause):
    scheduler, (bad, good) = scheduler_with(10, 5, 5)
    turn(scheduler)
    ask(scheduler, bad, 1, **job)
    ask(scheduler, good, 1)
    planned = turn(scheduler)
    assert [session for session, reason in planned.invalid if cause in reason] == [bad]
    assert (sizes(planned), scheduler.ledger.free) == ([(1, 1)], 9)


@pytest.mark.parametrize("seed", range(30))
def test_rows_that_share_pages_read_back_what_they_wrote(seed):
    """Random rewinds and reorderings, against plain lists."""
    rng, ledger = Random(seed), PageLedger(400)
    memory, table, rows = {}, [[]], [[]]
    for step in range(40):
        position = rng.randint(max(0, len(rows[0]) - 20), len(rows[0]))
        order = rng.choices(range(len(rows)), k=rng.randint(1, 4))
        end = position + rng.randint(1, 25)
        ledger.truncate(table, position)
        ledger.select(table, order)
        expected_free = ledger.free - ledger.needed(table, position, end)
        for source, target in ledger.extend(table, position, end):
            memory |= {(target, offset): memory.get((source, offset)) for offset in range(PAGE_TOKENS)}
        rows = [rows[old][:position] + [(step, new)] * (end - position) for new, old in enumerate(order)]
        for pages, row in zip(table, rows, strict=True):
            memory |= {(pages[at // PAGE_TOKENS], at % PAGE_TOKENS): row[at] for at in range(position, end)}
        assert [[memory[pages[at // PAGE_TOKENS], at % PAGE_TOKENS] for at in range(end)] for pages in table] == rows
        assert (
            ledger.free
            == expected_free
            == 400 - len({page for row in table for page in row})
            == 400 - ledger.freed([table])
        )
