import pytest

from tepals.core.errors import ServerError
from tepals.core.messages import Fault
from tepals.core.retry import MAX_BAN_SECONDS, Attempts, Ban, RetryPolicy

POLICY = RetryPolicy(max_retries=1, request_timeout=100, min_backoff=1, max_backoff=5, ban_timeout=10)


def test_pauses_begin_at_nothing_and_double_to_a_ceiling():
    attempts = Attempts(POLICY, began=0)
    assert [attempts.next_pause() for _ in range(6)] == [0, 1, 2, 4, 5, 5]


def test_evictions_are_free_only_for_as_long_as_a_step_may_take():
    attempts = Attempts(POLICY, began=0)
    for now in range(101):
        attempts.count(Fault.EVICTED, "evicted", now)
    with pytest.raises(ServerError, match=r"2 attempts.*evicted"):
        attempts.count(Fault.EVICTED, "evicted", 101)


def test_a_ban_grows_and_outlasts_a_silent_server():
    ban = Ban().renewed(POLICY, 1000).renewed(POLICY, 2000)
    assert ban.holds(record_issued=2010, now=2019)
    assert not ban.holds(record_issued=2010, now=2021)
    assert ban.holds(record_issued=1999, now=9999)
    assert Ban(failures=10**6).renewed(POLICY, 0).until == MAX_BAN_SECONDS
