"""Allocates the pages of a paged KV cache. It keeps page tables and reference counts, and never touches a tensor."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence

from tepals.core.limits import PAGE_TOKENS

_LEAST_SLIDING_TOKENS = 16384

PageTable = list[list[int]]  # for each row of a session, its pages in order


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def sliding_tokens(cache_tokens: int, window: int) -> int:
    """The cache size for a sliding-window block, which is capped because sessions free its pages as they grow."""
    return min(cache_tokens, max(_LEAST_SLIDING_TOKENS, 8 * window))


class PageAllocator:
    """Reference-counted pages with copy-on-write: rows that copy each other, as beams do, share until one writes."""

    def __init__(self, total: int) -> None:
        self.total = total
        # The lowest page is allocated first. That keeps a lone session contiguous, and leaves high pages untouched.
        self._free = list(range(total))
        self._ref_counts = [0] * total

    @property
    def free(self) -> int:
        return len(self._free)

    def select(self, table: PageTable, order: Sequence[int]) -> None:
        """Makes row i a copy of row `order[i]`."""
        rows = self.fork([table[index] for index in order])
        self.truncate(table, 0)
        table[:] = rows

    def fork(self, table: PageTable) -> PageTable:
        """A second table of the same pages."""
        for row in table:
            for page in row:
                self._ref_counts[page] += 1
        return [list(row) for row in table]

    def ends_in_a_shared_page(self, table: PageTable) -> bool:
        """Whether another session holds the last page of some row."""
        return any(rows < self._ref_counts[page] for page, rows in Counter(row[-1] for row in table if row).items())

    def truncate(self, table: PageTable, length: int) -> None:
        keep = pages_for(length)
        for row in table:
            while len(row) > keep:
                self._release(row.pop())

    def drop_first(self, table: PageTable, pages: int) -> None:
        """Releases each row's first pages, once they have left a sliding window."""
        for row in table:
            for page in row[:pages]:
                self._release(page)
            del row[:pages]

    def needed(self, table: PageTable, position: int, end: int) -> int:
        """How many free pages `extend` would take."""
        fresh = sum(pages_for(end) - len(row) for row in table)
        if position % PAGE_TOKENS == 0:
            return fresh
        written = Counter(row[-1] for row in table if row)
        # The last holder of a page writes in place.
        return fresh + sum(rows - (rows == self._ref_counts[page]) for page, rows in written.items())

    def freed(self, tables: Iterable[PageTable]) -> int:
        """How many pages would be freed by releasing these tables."""
        held = Counter(page for table in tables for row in table for page in row)
        return sum(rows == self._ref_counts[page] for page, rows in held.items())

    def extend(self, table: PageTable, position: int, end: int) -> list[tuple[int, int]]:
        """Makes `position:end` writable in a table truncated to `position`. Returns pages to copy, as (from, to)."""
        copies = []
        for row in table:
            if row and position % PAGE_TOKENS and self._ref_counts[shared := row[-1]] > 1:
                self._release(shared)
                row[-1] = self._take()
                copies.append((shared, row[-1]))
            while len(row) < pages_for(end):
                row.append(self._take())
        return copies

    def _take(self) -> int:
        page = heapq.heappop(self._free)
        self._ref_counts[page] = 1
        return page

    def _release(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page] == 0:
            heapq.heappush(self._free, page)
