"""A client's retries: time-outs and backoff for a step, and bans on servers that fail."""

from dataclasses import dataclass

from tepals.core.errors import ServerError
from tepals.core.messages import Fault

MAX_BAN_SECONDS = 900.0


def doubling(first: float, times: int, ceiling: float) -> float:
    """Exponential backoff: `first`, doubled that many `times`, up to `ceiling`."""
    return min(first * 2.0 ** min(times, 30), ceiling)


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    request_timeout: float = 180.0
    """Seconds that a live server may hold a step before the client looks elsewhere."""
    route_timeout: float = 60.0
    """Seconds to wait for a server of blocks that nobody holds."""
    max_retries: int | None = 10
    """Lost hops that one step survives. None means any number."""
    min_backoff: float = 0.25
    max_backoff: float = 2.0
    ban_timeout: float = 15.0
    """Seconds for which a failed server is avoided. It doubles with each failure in a row."""


@dataclass
class Attempts:
    """Counts one step's failures against the retry policy."""

    policy: RetryPolicy
    began: float
    faults: int = 0
    pauses: int = 0
    last_fault: str = ""
    starved_since: float | None = None  # when some blocks were first found to have no working server

    def count(self, fault: Fault, description: str, now: float) -> None:
        """Notes a lost hop, and raises if it is one too many."""
        self.last_fault = description
        # Preemption at a full server is normal, so it counts as a fault only once the step has timed out.
        if fault in (Fault.EVICTED, Fault.BUSY) and now - self.began < self.policy.request_timeout:
            return
        self.faults += 1
        if self.policy.max_retries is not None and self.faults > self.policy.max_retries:
            raise ServerError(f"Gave up after {self.faults} attempts (see max_retries). The last: {description}")

    def next_pause(self) -> float:
        """The backoff before the next retry, in seconds. The first retry is immediate."""
        self.pauses += 1
        return doubling(self.policy.min_backoff, self.pauses - 2, self.policy.max_backoff) if self.pauses > 1 else 0.0


@dataclass(frozen=True)
class Ban:
    """A period for which a client avoids a server. It doubles with each failure in a row."""

    failures: int = 0
    since: float = 0.0
    until: float = 0.0

    def renewed(self, policy: RetryPolicy, now: float) -> "Ban":
        return Ban(self.failures + 1, now, now + doubling(policy.ban_timeout, self.failures, MAX_BAN_SECONDS))

    def holds(self, record_issued: float, now: float) -> bool:
        """Whether the ban applies. It also lasts until the server announces itself again, so a dead one is left out."""
        return now < self.until or record_issued < self.since
