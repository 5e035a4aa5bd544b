"""Packs the steps of many sessions into one sequence, and keeps their attention apart."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tepals.core.limits import PAGE_TOKENS
from tepals.core.pages import PageTable, pages_for
from tepals.model.cache import PagePool
from tepals.model.inputs import Inputs

PACKED_ATTENTION = "tepals_packed"
_SHORT_CONTEXT = 64  # contexts up to this long attend together; longer ones, with those within a factor of two


@dataclass(frozen=True)
class Segment:
    """One session's part of a pass."""

    inputs: Inputs
    position: int
    table: PageTable
    copies: Sequence[tuple[int, int]] = ()  # pages to copy first, as (from, to)
    padded: bool = False  # whether the session has ever had padding

    @property
    def end(self) -> int:
        return self.position + self.inputs.length

    @property
    def shape_class(self) -> tuple[int, int]:
        return self.inputs.length, ((self.end - 1) // _SHORT_CONTEXT).bit_length()


class _Group(NamedTuple):
    """Rows that attend in one call, each with `length` new tokens and a context padded to `context`."""

    rows: int
    length: int
    context: int
    mask: torch.Tensor | None


def _join(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class PackedBatch:
    """The layout of one pass. It is worked out once, on the CPU, and serves every block.

    transformers' layers take it for their cache.
    """

    def __init__(self, segments: Sequence[Segment], pool: PagePool, dtype: torch.dtype) -> None:
        self._pool, self._dtype, self._device = pool, dtype, pool.device
        self._order = sorted(range(len(segments)), key=lambda index: segments[index].shape_class)
        self._segments = [segments[index] for index in self._order]
        self._sizes = [segment.inputs.rows * segment.inputs.length for segment in self._segments]
        self.hidden = _join([part.inputs.hidden.flatten(0, 1).to(dtype) for part in self._segments]).to(self._device)
        self.position_ids = _join([_position_ids(part) for part in self._segments]).to(self._device)[None]
        self.has_prompts = any(segment.inputs.prompts is not None for segment in segments)

        writes = [slot for segment in self._segments for slot in _written_slots(segment)]
        self._writes = torch.tensor(writes).to(self._device)
        pool.copy_pages([copy for segment in segments for copy in segment.copies])
        attended = _join([part.inputs.attended().flatten() for part in self._segments])
        pool.attended.index_copy_(0, self._writes, attended.to(self._device))

        classes = [list(group) for _, group in itertools.groupby(self._segments, lambda part: part.shape_class)]
        self._reads = _contiguous(segments) or _join([_read_slots(members) for members in classes]).to(self._device)
        self._groups = [self._group(members) for members in classes]

    def unpack(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        """Each segment's part of `hidden`, in the order in which they were given."""
        parts = dict(zip(self._order, zip(self._segments, hidden.split(self._sizes), strict=True), strict=True))
        return [part.view(segment.inputs.hidden.shape) for _, (segment, part) in sorted(parts.items())]

    def prompted(self, hidden: torch.Tensor, nth_block: int) -> torch.Tensor:
        """`hidden`, with the prompts for the pass's nth block added."""
        if not self.has_prompts:
            return hidden
        hidden = hidden.clone()
        for segment, part in zip(self._segments, hidden.view(-1, hidden.shape[-1]).split(self._sizes), strict=True):
            if (prompts := segment.inputs.prompts) is not None:
                part.view(segment.inputs.hidden.shape)[:, : prompts.shape[2]] += prompts[nth_block].to(part)
        return hidden

    def store(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Writes the new tokens' states, and returns every row's context. All are [tokens, heads, head size]."""
        all_keys, all_values = self._pool.of_block(block, keys, values)
        all_keys.index_copy_(0, self._writes, keys)
        all_values.index_copy_(0, self._writes, values)
        if isinstance(self._reads, slice):
            return all_keys[self._reads], all_values[self._reads]
        return all_keys.index_select(0, self._reads), all_values.index_select(0, self._reads)

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
        """Attention over the contexts that `store` returned. The result is [tokens, heads * head size]."""
        if len(self._groups) == 1:
            return _attend(self._groups[0], queries, keys, values, scale)
        tokens = [group.rows * group.length for group in self._groups]
        slots = [group.rows * group.context for group in self._groups]
        parts = zip(self._groups, queries.split(tokens), keys.split(slots), values.split(slots), strict=True)
        return torch.cat([_attend(*part, scale) for part in parts])

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`store`, in transformers' layout of [1, heads, tokens, head size]."""
        keys, values = self.store(layer_idx, keys[0].transpose(0, 1), values[0].transpose(0, 1))
        return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]

    def _group(self, members: Sequence[Segment]) -> _Group:
        rows, length = sum(len(member.table) for member in members), members[0].inputs.length
        context = max(member.end for member in members)
        padded = any(member.padded for member in members)
        if length == 1 and not padded and all(member.end == context for member in members):
            return _Group(rows, length, context, None)
        visible = (torch.arange(context) <= _positions(members)[:, :, None]).to(self._device)
        if padded:
            visible = visible & self._pool.attended[_read_slots(members).to(self._device)].view(rows, 1, context)
        # An additive mask is what attention works with; made here, it is not converted again in every block.
        mask = torch.zeros(visible.shape, dtype=self._dtype, device=self._device).masked_fill_(~visible, -torch.inf)
        return _Group(rows, length, context, mask[:, None])


def _positions(members: Sequence[Segment]) -> torch.Tensor:
    """[rows, length]: where the new tokens go in their sessions."""
    starts = [[member.position] for member in members for _ in member.table]
    return torch.tensor(starts) + torch.arange(members[0].inputs.length)


def _position_ids(segment: Segment) -> torch.Tensor:
    given = segment.inputs.position_ids
    return (
        torch.tensor([*range(segment.position, segment.end)] * len(segment.table)) if given is None else given.flatten()
    )


def _written_slots(segment: Segment) -> list[int]:
    places = [divmod(position, PAGE_TOKENS) for position in range(segment.position, segment.end)]
    return [row[page] * PAGE_TOKENS + offset for row in segment.table for page, offset in places]


def _read_slots(members: Sequence[Segment]) -> torch.Tensor:
    """Every row's context, each as long as the longest, end to end."""
    context = max(member.end for member in members)
    width = pages_for(context)
    pages = torch.tensor([(row + [0] * width)[:width] for member in members for row in member.table])
    slots = (pages[:, :, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten(1)
    # A short row is filled out with its own last slot. Anything else might hold NaN, which no mask can hide.
    return slots.gather(1, torch.arange(context).minimum(_positions(members)[:, -1:])).flatten()


def _contiguous(segments: Sequence[Segment]) -> slice | None:
    """The slots of a lone row whose pages are consecutive. Its context can be read in place."""
    if len(segments) > 1 or len(segments[0].table) > 1:
        return None
    pages = segments[0].table[0]
    if pages != list(range(pages[0], pages[0] + len(pages))):
        return None
    return slice(pages[0] * PAGE_TOKENS, pages[0] * PAGE_TOKENS + segments[0].end)


def _attend(
    group: _Group, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
) -> torch.Tensor:
    rows, length, context, mask = group
    heads, size = keys.shape[1:]
    keys = keys.view(rows, context, heads, size).transpose(1, 2)
    values = values.view(rows, context, heads, -1).transpose(1, 2)
    if length == 1:
        # The query heads that share a key head stand in for positions, so each key is read once.
        mixed = scaled_dot_product_attention(queries.view(rows, heads, -1, size), keys, values, mask, scale=scale)
        return mixed.reshape(rows, -1)
    queries = queries.view(rows, length, -1, size).transpose(1, 2)
    mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
    return mixed.transpose(1, 2).reshape(rows * length, -1)


def _packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    packed_batch: PackedBatch,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return packed_batch.attend(query, key, value, scaling).view(1, *query.shape[:2], -1), None


# transformers builds no mask for an attention function that it does not know.
AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
