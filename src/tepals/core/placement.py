"""Where a server helps most: lift the weakest block first, then the next weakest.

Every server works from the same records with no randomness, so they agree on who goes where without talking.
"""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tepals.core.blocks import Blocks
from tepals.core.records import CHOOSING, JOINING, ONLINE, ServerRecord

_UNITS = 1000  # capacities are whole numbers, so that taking a server away leaves no rounding behind


@dataclass(frozen=True)
class Placement:
    """The servers of one model, as their records stand."""

    records: Sequence[ServerRecord]
    model_blocks: int

    def choose(self, peer: str) -> Blocks:
        """The span for a server that is choosing. Those that choose at the same time go in the order of their ids."""
        capacity = self._capacity(JOINING, ONLINE)
        for record in sorted(self.records, key=lambda record: record.peer):
            if record.state == CHOOSING:
                span = max(self._spans(record), key=lambda span: sorted(_added(capacity, span, self._share(record))))
                if record.peer == peer:
                    return span
                capacity = _added(capacity, span, self._share(record))
        raise KeyError(peer)

    def better_span(self, record: ServerRecord, quality: float) -> Blocks | None:
        """Where an online server should move, if a block there has less than `quality` of what the move would give it.

        Each move makes the sorted capacities lexicographically greater, so a swarm cannot move for ever.
        """
        share, now, online = self._share(record), self._capacity(JOINING, ONLINE), self._capacity(ONLINE)
        # A server serves nothing while it moves, which must not break a model that works.
        if all(online) and not all(_added(online, record.blocks, -share)):
            return None
        without = _added(now, record.blocks, -share)
        needed = [block for block in record.blocks.indices if not without[block]]
        allowed = [span for span in self._spans(record) if all(block in span.indices for block in needed)]
        best = max(allowed, key=lambda span: sorted(_added(without, span, share)))
        for before, after in zip(sorted(now), sorted(_added(without, best, share)), strict=True):
            if before != after:
                return best if before < quality * after else None
        return None

    def is_first_in_line(self, peer: str, quality: float) -> bool:
        """Whether no server with a lower id would move too. One move at a time keeps a herd from filling one gap."""
        rivals = (record for record in self.records if record.peer < peer and record.movable and record.state == ONLINE)
        return not any(self.better_span(record, quality) for record in rivals)

    def capacity(self, *states: str) -> list[float]:
        """Each block's tokens a second, over the servers in these states."""
        return [units / _UNITS for units in self._capacity(*states)]

    def _spans(self, record: ServerRecord) -> list[Blocks]:
        length = len(record.blocks)
        return [Blocks(start, start + length) for start in range(self.model_blocks - length + 1)]

    def _share(self, record: ServerRecord) -> int:
        """The tokens a second that a server adds to each of its blocks. An unmeasured one counts as typical."""
        return max(1, round(_UNITS * record.span_speed(record.throughput or self._typical_throughput)))

    @cached_property
    def _typical_throughput(self) -> float:
        return statistics.median([record.throughput for record in self.records if record.throughput] or [1.0])

    def _capacity(self, *states: str) -> list[int]:
        steps = [0] * (self.model_blocks + 1)
        for record in self.records:
            if record.state in states:
                steps[record.start] += self._share(record)
                steps[record.end] -= self._share(record)
        return list(itertools.accumulate(steps[:-1]))


def _added(capacity: Sequence[int], span: Blocks, share: int) -> list[int]:
    return [held + share * (span.start <= block < span.end) for block, held in enumerate(capacity)]
