import weakref

import pytest

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.fairness import STARVING_SECONDS
from tepals.core.limits import MAX_STEPS_AHEAD
from tepals.core.pages import PageAllocator
from tepals.core.prefill_budget import PrefillBudget
from tepals.core.scheduler import IDLE_SECONDS, REWIND_TOKENS, Job, Scheduler, SlidingWindow

SPAN = Blocks(0, 4)


def scheduler_with(pages, *lengths, pass_tokens=1000):
    """Sessions, oldest first, each with a first step of that length waiting."""
    scheduler = Scheduler(PageAllocator(pages), PrefillBudget(32, 32), pass_tokens=pass_tokens)
    sessions = [scheduler.open(bytes([age]), age, SPAN, 0) for age in range(len(lengths))]
    for session, length in zip(sessions, lengths, strict=True):
        ask(scheduler, session, length)
    return scheduler, sessions


def ask(scheduler, session, length, position=None, rows=1, order=None):
    position = session.length if position is None else position
    scheduler.submit(Job(session, session.next_number, position, rows, length, order))


def run_pass(scheduler, now=1):
    output = scheduler.schedule(now)
    for job in output.jobs:
        scheduler.record(job, now)
    return output


def sizes(output):
    return [(job.session.born, job.scheduled) for job in output.jobs]


def test_a_pass_takes_every_decode_step_and_prompts_take_turns():
    scheduler, _ = scheduler_with(100, 70, 1, 40, 1)
    passes = [sizes(run_pass(scheduler, now)) for now in range(1, 6)]
    assert passes == [[(0, 32), (1, 1), (3, 1)], [(2, 32)], [(0, 32)], [(2, 8), (0, 6)], []]


def test_a_pass_keeps_within_its_bound_on_tokens_of_both_kinds():
    scheduler, _ = scheduler_with(100, 1, 1, 1, 7, pass_tokens=2)
    assert [sizes(run_pass(scheduler, now)) for now in (1, 2, 3)] == [[(0, 1), (1, 1)], [(2, 1), (3, 1)], [(3, 2)]]


def test_sliding_blocks_keep_a_bounded_cache_and_a_rewind_past_it_means_a_replay():
    scheduler, (session,) = scheduler_with(100, 32)
    scheduler.sliding_window = SlidingWindow(20, sliding := PageAllocator(9))
    while run_pass(scheduler).jobs and session.length < 1000:
        ask(scheduler, session, 32)
    assert (session.length, scheduler.allocator.free, sliding.free) == (1024, 36, 3)
    ask(scheduler, session, 1, position=1024 - REWIND_TOKENS)
    assert sizes(run_pass(scheduler)) == [(0, 1)]
    ask(scheduler, session, 1, position=900)
    assert run_pass(scheduler).evicted == [session] and (scheduler.allocator.free, sliding.free) == (100, 9)


def test_sessions_on_other_blocks_get_a_pass_of_their_own():
    scheduler, (_, second) = scheduler_with(100, 1, 1)
    second.blocks = Blocks(2, 4)
    assert [sizes(run_pass(scheduler)), sizes(run_pass(scheduler))] == [[(0, 1)], [(1, 1)]]


def test_steps_run_in_the_order_of_their_numbers():
    scheduler, (session,) = scheduler_with(100, 1)
    scheduler.submit(third := Job(session, 2, 2, 1, 1))
    run_pass(scheduler)
    assert not run_pass(scheduler).jobs
    scheduler.submit(second := Job(session, 1, 1, 1, 1))
    assert [run_pass(scheduler).jobs[0] for _ in range(2)] == [second, third]
    assert session.has_seen(2) and not session.has_seen(3)
    with pytest.raises(InvalidRequestError, match="ahead"):
        scheduler.submit(Job(session, 3 + MAX_STEPS_AHEAD, 3, 1, 1))


def test_newcomers_queue_and_the_oldest_evicts_the_youngest():
    scheduler, (oldest, middle, youngest, newcomer) = scheduler_with(3, 16, 16, 16, 1)
    assert run_pass(scheduler).queued == [newcomer]
    run_pass(scheduler)
    ask(scheduler, oldest, 1)
    output = run_pass(scheduler)
    assert (output.evicted, output.queued, sizes(output)) == ([youngest], [], [(0, 1)])
    scheduler.close(middle)
    assert sizes(run_pass(scheduler)) == [(3, 1)]


def test_an_idle_session_gives_way_to_a_younger_one():
    scheduler, (idle, _) = scheduler_with(1, 1, 1)
    run_pass(scheduler, now=1)
    assert not run_pass(scheduler, now=IDLE_SECONDS).jobs
    output = run_pass(scheduler, now=IDLE_SECONDS + 2)
    assert (output.evicted, sizes(output)) == ([idle], [(1, 1)])


def test_a_cancel_skips_the_steps_that_have_not_begun():
    scheduler, (session,) = scheduler_with(100, 40)
    scheduler.submit(stale := Job(session, 1, 40, 1, 1))
    run_pass(scheduler)
    assert scheduler.cancel(session, 3) == [stale] and session.has_seen(2)
    scheduler.submit(Job(session, 3, 20, 1, 2))
    assert [sizes(run_pass(scheduler)) for _ in range(3)] == [[(0, 8)], [(0, 2)], []] and session.length == 22


def test_closing_a_session_frees_its_waiting_jobs_at_once():
    scheduler, (session,) = scheduler_with(100, 1)
    job = weakref.ref(session.jobs[0])
    scheduler.close(session)
    assert job() is None


def test_parked_pages_are_shared_count_as_free_and_go_first():
    scheduler, (source, running) = scheduler_with(5, 32, 16)
    run_pass(scheduler), run_pass(scheduler)
    source.parked = True
    assert (scheduler.free_pages, scheduler.running) == (4, 1)
    scheduler.fork(fork := scheduler.open(b"fork", 2, SPAN, 1), source)
    ask(scheduler, fork, 1, position=16)
    run_pass(scheduler)
    assert fork.table[0][0] == source.table[0][0] and scheduler.allocator.free == 1
    ask(scheduler, running, 32)
    assert run_pass(scheduler).evicted == [source]


def test_a_peer_that_claims_to_be_oldest_keeps_only_its_quota():
    scheduler = Scheduler(PageAllocator(8), PrefillBudget(1000, 1000), 1000)
    for nth in range(8):
        ask(scheduler, scheduler.open(bytes([nth]), 0, SPAN, 0, "greedy"), 16)
    run_pass(scheduler)
    ask(scheduler, honest := scheduler.open(b"honest", 99, SPAN, 1, "honest"), 64)
    assert len(run_pass(scheduler).evicted) == 4 and honest.length == 64
    ask(scheduler, again := scheduler.open(b"again", 0, SPAN, 1, "greedy"), 16)
    assert run_pass(scheduler).queued == [again]


def test_one_huge_old_session_starves_nobody_for_long():
    scheduler = Scheduler(PageAllocator(8), PrefillBudget(1000, 1000), 1000)
    ask(scheduler, hog := scheduler.open(b"hog", 0, SPAN, 0, "greedy"), 120)
    run_pass(scheduler)
    ask(scheduler, honest := scheduler.open(b"honest", 99, SPAN, 1, "honest"), 16)
    assert run_pass(scheduler).queued == [honest]
    ask(scheduler, hog, 1)
    later = 2 + STARVING_SECONDS
    assert run_pass(scheduler, later).evicted == [hog] and honest.length == 16
    ask(scheduler, again := scheduler.open(b"again", 0, SPAN, later, "greedy"), 120)
    assert run_pass(scheduler, later).queued == [again]


def test_peers_share_the_prefill_equally_however_many_sessions_each_has():
    scheduler = Scheduler(PageAllocator(1000), PrefillBudget(32, 32), 1000)
    for nth, peer in enumerate(["greedy"] * 20 + ["honest"]):
        ask(scheduler, scheduler.open(bytes([nth]), nth, SPAN, 0, peer), 320)
    assert sum(run_pass(scheduler, now).jobs[0].session.peer == "honest" for now in range(1, 11)) == 5


@pytest.mark.parametrize(
    ("job", "cause"), [({"position": 6}, "gap"), ({"rows": 2}, "2 rows"), ({"order": (1,)}, "outside a batch")]
)
def test_an_impossible_step_ends_its_session_alone(job, cause):
    scheduler, (bad, good) = scheduler_with(10, 5, 5)
    run_pass(scheduler)
    ask(scheduler, bad, 1, **job)
    ask(scheduler, good, 1)
    output = run_pass(scheduler)
    assert [session for session, reason in output.invalid if cause in reason] == [bad]
    assert (sizes(output), scheduler.allocator.free) == ([(1, 1)], 9)


def test_long_prompts_that_do_not_fit_together_queue_and_none_is_computed_twice():
    scheduler, computed, now = Scheduler(PageAllocator(1024), PrefillBudget(128, 128), 384), 0, 0.0
    sessions = [scheduler.open(bytes([nth]), nth, Blocks(0, 1), now, reach=4000) for nth in range(10)]
    while scheduler.sessions:
        for session in sessions:
            if session.length == 4000:
                scheduler.close(session)
            elif not session.jobs:
                scheduler.submit(Job(session, session.next_number, session.length, 1, min(64, 4000 - session.length)))
        output = scheduler.schedule(now := now + 0.01)
        assert not output.evicted
        for job in output.jobs:
            computed += job.scheduled
            scheduler.record(job, now)
    assert computed == 10 * 4000


@pytest.mark.parametrize("length", [1, 2])
def test_a_session_that_claims_the_whole_cache_and_never_fills_it_keeps_nobody_out(length):
    scheduler, now = Scheduler(PageAllocator(100), PrefillBudget(128, 128), 384), 0.0
    hog = scheduler.open(b"hog", 0, Blocks(0, 1), now, "one", reach=1600)
    scheduler.submit(Job(hog, 0, 0, 1, length))
    scheduler.record(*scheduler.schedule(now).jobs, now)
    scheduler.submit(Job(other := scheduler.open(b"other", 1, Blocks(0, 1), now, "two", reach=128), 0, 0, 1, 64))
    while not other.has_begun:
        hog.active_at = now = now + 1
        assert now < 60
        scheduler.schedule(now)
