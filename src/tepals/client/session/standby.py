"""The replacement for a draining hop, which is built beside the route while the session goes on."""

from collections.abc import Sequence

from tepals.client.session.hop import Hop, HopState

_NEARLY_CAUGHT_UP = 16  # positions, which the session will wait for
_REPORT_SECONDS = 1.0


class Standby:
    """Its hops are fed the log, and then each step as it is committed. No step waits for them."""

    def __init__(self, hops: Sequence[Hop]) -> None:
        self.hops = hops
        self._reported_at = 0.0

    @property
    def has_failed(self) -> bool:
        return any(hop.state in (HopState.LOST, HopState.DRAINING) for hop in self.hops)

    @property
    def has_caught_up(self) -> bool:
        behind = (hop.pending for hop in self.hops)
        return all(
            len(chunks) <= _NEARLY_CAUGHT_UP and sum(each.inputs.length for each in chunks) <= _NEARLY_CAUGHT_UP
            for chunks in behind
        )

    def report(self, now: float) -> bool:
        """Whether to tell the draining server, now, that there is progress."""
        latest = max(max(hop.answered_at, hop.progress_at) for hop in self.hops)
        if is_due := now - self._reported_at > _REPORT_SECONDS and (
            latest > self._reported_at or not self._reported_at
        ):
            self._reported_at = now
        return is_due
