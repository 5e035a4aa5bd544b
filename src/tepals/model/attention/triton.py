"""Attention by our Triton kernels, which read pages in place. Its pool is laid out as `SdpaAttention`'s is."""

from collections.abc import Sequence

import torch

from tepals.core.pages import pages_for
from tepals.model.attention.backend import AttentionBackend, Row, Scoring
from tepals.model.attention.pool import PagePool
from tepals.model.transfers import pinned_for, upload
from tepals.model.triton.attention import DECODE_TILE, PREFILL_TILE, Cache, PageTables, attend, lay_out
from tepals.model.triton.support import MAX_HEAD_SIZE, KernelError

_MOST_DECODE_TOKENS = 4  # of a row. Each of them reads the context for itself


class TritonAttention(AttentionBackend):
    """The Triton step writes the cache as it applies RoPE, so it uses `cache_of` and `tables` in place of `store`."""

    def __init__(self, rows: Sequence[Row], attended: torch.Tensor | None, pool: PagePool, dtype: torch.dtype) -> None:
        _check_pages(rows, pool)
        tile = DECODE_TILE if max(row.length for row in rows) <= _MOST_DECODE_TOKENS else PREFILL_TILE
        tokens, tiles = sum(row.length for row in rows), sum(-(-row.length // tile) for row in rows)
        self._pool = pool
        self.tables = PageTables.of(upload(lay_out(rows, attended, tile), pool.device), tokens, tiles, tile)

    def cache_of(self, block: int, like: torch.Tensor) -> Cache:
        """`like` has the shape and dtype of some keys."""
        return Cache(*self._pool.of_block(block, like, like), self._pool.attended, self._pool.window)

    def store(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if keys.shape != values.shape or keys.shape[2] > MAX_HEAD_SIZE:
            raise KernelError(f"Triton's attention cannot take keys of {keys.shape[2]} and values of {values.shape[2]}")
        cache, slots = self.cache_of(block, keys), self.tables.slots.long()
        for whole, new in zip(cache[:3], (keys, values, self.tables.attended.bool()), strict=True):
            whole.index_copy_(0, slots, new)
        self._stored = cache
        return cache.keys, cache.values

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        if not (_is_same(keys, self._stored.keys) and _is_same(values, self._stored.values)):
            raise KernelError("Triton's attention reads the cache in place, but these layers change it on the way")
        return self.attend_to(self._stored, queries, scoring)

    def attend_to(self, cache: Cache, queries: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        scale = scoring.scale or queries.shape[2] ** -0.5
        return attend(queries, cache, self.tables, scale, scoring.softcap, scoring.sinks)


class FixedAttention(TritonAttention):
    """For a graph: its tables keep their address and their size, and are filled anew before each replay."""

    def __init__(self, pool: PagePool, numbers: torch.Tensor, tokens: int) -> None:
        """`numbers` is from `room_for`. Graphs that never run at once can share it."""
        self._pool = pool
        self._numbers = numbers
        self.tables = PageTables.of(numbers, tokens, tokens, DECODE_TILE)

    @staticmethod
    def room_for(pool: PagePool, tokens: int) -> torch.Tensor:
        """A token has a slot, a mark and a tile, and its row may hold every page."""
        return torch.empty(tokens * (6 + pool.pages), dtype=torch.int32, device=pool.device)

    def fill(self, rows: Sequence[Row], attended: torch.Tensor | None) -> None:
        _check_pages(rows, self._pool)
        numbers = lay_out(rows, attended, DECODE_TILE, len(self.tables.slots) - sum(row.length for row in rows))
        self._numbers[: len(numbers)].copy_(pinned_for(numbers, self._pool.device), non_blocking=True)


def _check_pages(rows: Sequence[Row], pool: PagePool) -> None:
    """The kernels check no bounds, and a stray address would end the process."""
    if any(len(row.pages) < pages_for(row.end) or max(row.pages) >= pool.pages for row in rows):
        raise IndexError("a pass does not match its pages")


def _is_same(given: torch.Tensor, stored: torch.Tensor) -> bool:
    return (given.data_ptr(), given.shape) == (stored.data_ptr(), stored.shape) and given.is_contiguous()
