"""Packs the steps of many sessions into one sequence, and keeps their attention apart."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tepals.core.limits import PAGE_TOKENS
from tepals.core.pages import PageTable, pages_for
from tepals.model.attention.pool import PagePool
from tepals.model.attention.sdpa import Group, Scoring, attend
from tepals.model.lora.lora import Lora, LoraBatch
from tepals.model.states.inputs import Inputs

_SHORT_CONTEXT = 64  # contexts up to this long attend together; longer ones, with those within a factor of two


@dataclass(frozen=True)
class Segment:
    """One session's part of a pass."""

    inputs: Inputs
    position: int
    table: PageTable
    copies: Sequence[tuple[int, int]] = ()  # pages to copy first, as (from, to)
    padded: bool = False  # whether the session has ever had padding
    sliding: "Segment | None" = None  # the same, as sliding blocks hold it: without the pages that they have let go
    order: Sequence[int] | None = None  # for a family that is not paged: how to reorder the rows first
    memory: dict[str, Any] = field(default_factory=dict)  # and where its cache stays between steps
    lora: Lora | None = None

    @property
    def end(self) -> int:
        return self.position + self.inputs.length

    @property
    def shape_class(self) -> tuple[int, int]:
        return self.inputs.length, ((self.end - 1) // _SHORT_CONTEXT).bit_length()


def join(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class _Layout:
    """Where a pass writes and reads in one pool, and which rows attend together."""

    def __init__(self, segments: Sequence[Segment], pool: PagePool, dtype: torch.dtype, window: int = 0) -> None:
        self.pool, self.window, self._dtype, self._device = pool, window, dtype, pool.device
        self.writes = torch.tensor([slot for segment in segments for slot in written_slots(segment)]).to(self._device)
        pool.copy_pages([copy for segment in segments for copy in segment.copies])
        attended = join([part.inputs.attended().flatten() for part in segments])
        pool.attended.index_copy_(0, self.writes, attended.to(self._device))
        classes = [list(group) for _, group in itertools.groupby(segments, lambda part: part.shape_class)]
        self.reads = _contiguous(segments) or join([_read_slots(members) for members in classes]).to(self._device)
        self.groups = [self._group(members) for members in classes]

    def _group(self, members: Sequence[Segment]) -> Group:
        rows, length = sum(len(member.table) for member in members), members[0].inputs.length
        context = max(member.end for member in members)
        padded, slides = any(member.padded for member in members), 0 < self.window < context
        if length == 1 and not (padded or slides) and all(member.end == context for member in members):
            return Group(rows, length, context, None)
        attended = self.pool.attended[_read_slots(members).to(self._device)] if padded else None
        return _masked(_positions(members), context, self.window, attended, self._dtype, self._device)

    def store(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        all_keys, all_values = self.pool.of_block(block, keys, values)
        all_keys.index_copy_(0, self.writes, keys)
        all_values.index_copy_(0, self.writes, values)
        if isinstance(self.reads, slice):
            return all_keys[self.reads], all_values[self.reads]
        return all_keys.index_select(0, self.reads), all_values.index_select(0, self.reads)


class _Uncached:
    """The layout of one segment of whole sequences. It leaves the pool alone, so gradients can flow."""

    def __init__(self, segments: Sequence[Segment], pool: PagePool, dtype: torch.dtype, window: int = 0) -> None:
        inputs, self.window = segments[0].inputs, window
        attended = None if inputs.mask is None else inputs.attended().to(pool.device)
        positions = torch.arange(inputs.length).expand(inputs.rows, -1)
        self.groups = [_masked(positions, inputs.length, window, attended, dtype, pool.device)]

    def store(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return keys, values


def _masked(
    positions: torch.Tensor,
    context: int,
    window: int,
    attended: torch.Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Group:
    behind = positions[:, :, None] - torch.arange(context)
    visible = ((behind >= 0) & (behind < window) if window else behind >= 0).to(device)
    if attended is not None:
        visible = visible & attended.view(len(positions), 1, context)
    # An additive mask is what attention works with; made here, it is not converted again in every block.
    mask = torch.zeros(visible.shape, dtype=dtype, device=device).masked_fill_(~visible, -torch.inf)
    return Group(len(positions), positions.shape[1], context, mask[:, None])


class PackedBatch:
    """The layout of one pass. It is worked out once, on the CPU, and serves every block.

    transformers' layers take it for their cache.
    """

    def __init__(
        self, segments: Sequence[Segment], pools: Sequence[PagePool], shard: int, dtype: torch.dtype, cached: bool
    ) -> None:
        """There is a pool, and a batch, for each shard."""
        pool, layout = pools[shard], _Layout if cached else _Uncached
        self._order = sorted(range(len(segments)), key=lambda index: segments[index].shape_class)
        self._segments = parts = [segments[index] for index in self._order]
        self._sizes = [segment.inputs.rows * segment.inputs.length for segment in parts]
        self.hidden = join([part.inputs.hidden.flatten(0, 1).to(dtype) for part in parts]).to(pool.device)
        self.position_ids = join([part.inputs.positions(part.position).flatten() for part in parts]).to(pool.device)[
            None
        ]
        self.has_prompts = any(segment.inputs.prompts is not None for segment in segments)
        self.loras = LoraBatch.of(
            [(part.lora, size) for part, size in zip(parts, self._sizes, strict=True)], shard, len(pools)
        )
        self._layout = self._full = self._sliding_layout = layout(parts, pool, dtype)
        self._sliding: Collection[int] = ()
        if pool.sliding is not None:
            self._sliding = pool.sliding.blocks
            self._sliding_layout = layout(
                [part.sliding or part for part in parts], pool.sliding.pool, dtype, pool.sliding.window
            )

    @property
    def window(self) -> int:
        """That of the block that has just stored its states, or 0."""
        return self._layout.window

    def long_rope(self) -> torch.Tensor | None:
        inputs = [segment.inputs for segment in self._segments]
        if all(each.long_rope is None for each in inputs):
            return None
        return join([each.is_long_rope().flatten() for each in inputs]).to(self.hidden.device)[None]

    def unpack(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        """Each segment's part of `hidden`, in the order in which they were given."""
        parts = dict(zip(self._order, zip(self._segments, hidden.split(self._sizes), strict=True), strict=True))
        return [part.view(segment.inputs.hidden.shape) for _, (segment, part) in sorted(parts.items())]

    def prompted(self, hidden: torch.Tensor, nth_block: int) -> torch.Tensor:
        """`hidden`, with the prompts for the pass's nth block added."""
        if not self.has_prompts:
            return hidden
        hidden = hidden.clone()
        for segment, end, size in zip(self._segments, itertools.accumulate(self._sizes), self._sizes, strict=True):
            if (prompts := segment.inputs.prompts) is not None:
                part = hidden.view(-1, hidden.shape[-1])[end - size : end]
                part.view(segment.inputs.hidden.shape)[:, : prompts.shape[2]] += prompts[nth_block].to(part)
        return hidden

    def store(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Writes the new tokens' states, and returns every row's context. All are [tokens, heads, head size]."""
        self._layout = self._sliding_layout if block in self._sliding else self._full
        return self._layout.store(block, keys, values)

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        """Attention over the contexts that `store` returned. The result is [tokens, heads * head size]."""
        groups = self._layout.groups
        if len(groups) == 1:
            return attend(groups[0], queries, keys, values, scoring)
        tokens, slots = (
            [group.rows * group.length for group in groups],
            [group.rows * group.context for group in groups],
        )
        parts = zip(groups, queries.split(tokens), keys.split(slots), values.split(slots), strict=True)
        return torch.cat([attend(*part, scoring) for part in parts])

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`store`, in transformers' layout of [1, heads, tokens, head size]."""
        keys, values = self.store(layer_idx, keys[0].transpose(0, 1), values[0].transpose(0, 1))
        return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]


def _positions(members: Sequence[Segment]) -> torch.Tensor:
    """[rows, length]: where the new tokens go in their sessions."""
    starts = [[member.position] for member in members for _ in member.table]
    return torch.tensor(starts) + torch.arange(members[0].inputs.length)


def written_slots(segment: Segment) -> list[int]:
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
