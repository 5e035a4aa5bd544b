"""Ranges of a model's blocks."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True, order=True, slots=True)
class Blocks:
    """Blocks `start` up to but not including `end`, written `start:end`."""

    start: int
    end: int

    def __str__(self) -> str:
        return f"{self.start}:{self.end}"

    def __len__(self) -> int:
        return max(0, self.end - self.start)

    @property
    def indices(self) -> range:
        return range(self.start, self.end)

    def holds(self, part: "Blocks") -> bool:
        """Whether `part` is a non-empty range inside this one."""
        return self.start <= part.start < part.end <= self.end

    def overlaps(self, other: "Blocks") -> bool:
        return self.start < other.end and other.start < self.end

    def split(self, parts: int) -> list["Blocks"]:
        """Splits it into up to `parts` ranges of nearly equal length."""
        edges = sorted({self.start + len(self) * part // parts for part in range(parts + 1)})
        return [Blocks(start, end) for start, end in pairwise(edges)]

    def gaps(self, covers: Iterable["Blocks"]) -> list["Blocks"]:
        """The parts of this range that none of `covers` holds."""
        gaps, reached = [], self.start
        for cover in sorted(covers):
            gaps.append(Blocks(reached, min(cover.start, self.end)))
            reached = max(reached, cover.end)
        return [gap for gap in [*gaps, Blocks(reached, self.end)] if gap]
