"""A rate limiter over a trailing period of time."""

from collections import deque


class RateLimit:
    """At most `each` times for a caller, and `total` times for all callers, in any `window` seconds."""

    def __init__(self, *, each: int, total: int, window: float) -> None:
        self._each, self._total, self._window = each, total, window
        self._granted: deque[tuple[float, str]] = deque()

    def wait(self, caller: str, now: float) -> float:
        """Returns 0, and counts the call, if the caller may go ahead. Otherwise returns the seconds until it may."""
        while self._granted and self._granted[0][0] <= now - self._window:
            self._granted.popleft()
        own = [when for when, who in self._granted if who == caller]
        if len(own) >= self._each:
            return own[0] + self._window - now
        if len(self._granted) >= self._total:
            return self._granted[0][0] + self._window - now
        self._granted.append((now, caller))
        return 0.0
