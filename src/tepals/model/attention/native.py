"""Attention by our C code, native/attention.h, which reads pages in place. It is for float32 on a CPU."""

from array import array
from collections.abc import Sequence
from ctypes import byref

import torch

from tepals.core.pages import pages_for
from tepals.model.attention.backend import AttentionBackend, Row, Scoring
from tepals.model.attention.pool import PagePool
from tepals.model.native.bindings import HEAD_MULTIPLE, MAX_HEAD_SIZE, Heads, PageTables, library, why_unavailable


class NativeAttention(AttentionBackend):
    """It has no sliding window, soft cap or sinks. The native step hands its `tables` straight to C."""

    @staticmethod
    def takes_heads(size: int) -> bool:
        return size <= MAX_HEAD_SIZE and size % HEAD_MULTIPLE == 0

    @classmethod
    def can_take(cls, pool: PagePool, dtype: torch.dtype, head_size: int) -> bool:
        is_plain = pool.device.type == "cpu" and dtype == torch.float32 and pool.sliding is None
        return is_plain and cls.takes_heads(head_size) and why_unavailable() is None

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

    def store(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        slots = torch.frombuffer(self._arrays[2], dtype=torch.long)
        all_keys, all_values = self._pool.of_block(block, keys, values)
        return all_keys.index_copy_(0, slots, keys), all_values.index_copy_(0, slots, values)

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        queries = queries.contiguous()
        mixed = torch.empty_like(queries)
        heads = describe_heads(queries.shape[1], keys, values, scoring)
        addresses = queries.data_ptr(), mixed.data_ptr()
        library().tepals_attend(byref(heads), byref(self.tables), *addresses, torch.get_num_threads())
        return mixed.flatten(1)


def describe_heads(heads: int, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> Heads:
    """One block's attention, for C. `keys` and `values` are the block's part of the pool."""
    _, key_heads, size = keys.shape
    if scoring.softcap or scoring.sinks is not None or keys.dtype != torch.float32 or keys.shape != values.shape:
        raise NotImplementedError("the native kernel has only plain attention, in float32")
    return Heads(heads, key_heads, size, scoring.scale or size**-0.5, keys.data_ptr(), values.data_ptr())
