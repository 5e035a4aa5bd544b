"""Attention by our C code, native/attention.h, which reads pages in place. It computes in float32, on a CPU."""

from array import array
from collections.abc import Sequence
from ctypes import byref

import torch

from tepals.core.pages import pages_for
from tepals.model.attention.backend import AttentionBackend, Row, Scoring
from tepals.model.attention.pool import PagePool
from tepals.model.native.bindings import STRIP, Heads, PageTables, address, library


class NativeAttention(AttentionBackend):
    """Only C knows the order within a page, so no other backend can share its pool. The native step uses `tables`."""

    cached_as = torch.float32

    def __init__(self, rows: Sequence[Row], attended: torch.Tensor | None, pool: PagePool, dtype: torch.dtype) -> None:
        self._pool = pool
        self._arrays = places, pages, slots = array("l"), array("l"), array("l")  # C holds their addresses
        for row in rows:
            places.extend((len(slots), row.length, row.position, len(pages)))
            pages.extend(row.pages[: pages_for(row.end)])
            slots.extend(row.new_slots)
        if max(pages) >= pool.pages or (attended is not None and len(attended) != len(slots)):
            raise IndexError("a pass does not match its pages")
        addresses = (numbers.buffer_info()[0] for numbers in self._arrays)
        self.tables = PageTables(len(slots), len(rows), *addresses, pool.attended.data_ptr())
        mask = None if attended is None else attended.contiguous()
        library().tepals_mark_padding(byref(self.tables), None if mask is None else mask.data_ptr())

    @classmethod
    def cache_of(cls, pool: PagePool, block: int, key_heads: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        like = torch.empty(0, key_heads, -(-size // STRIP) * STRIP, dtype=cls.cached_as, device="cpu")
        return pool.of_block(block, like, like)

    def store(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        _, key_heads, size = keys.shape
        cache = self.cache_of(self._pool, block, key_heads, size)
        heads = describe_heads(key_heads, size, self._pool.window, *cache, Scoring(None))
        keys, values = keys.contiguous(), values.contiguous()
        library().tepals_store(byref(heads), byref(self.tables), address(keys), address(values))
        return cache

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        queries = queries.contiguous()
        mixed = torch.empty_like(queries)
        heads = describe_heads(queries.shape[1], queries.shape[2], self._pool.window, keys, values, scoring)
        addresses = address(queries), address(mixed)
        library().tepals_attend(byref(heads), byref(self.tables), *addresses, torch.get_num_threads())
        return mixed.flatten(1)


class NarrowAttention(NativeAttention):
    """Half the cache, and half the reading, for a server that is not exact anyway."""

    cached_as = torch.bfloat16


def describe_heads(
    heads: int, size: int, window: int, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring
) -> Heads:
    """One block's attention, for C. `keys` and `values` are the block's part of the pool."""
    shape = heads, keys.shape[1], size, window, keys.itemsize
    scores = scoring.scale or size**-0.5, scoring.softcap or 0, address(scoring.sinks)
    return Heads(*shape, *scores, keys.data_ptr(), values.data_ptr())
