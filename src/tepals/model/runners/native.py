"""A whole pass through fused blocks as one native call, with no Python between the blocks."""

from array import array
from collections.abc import Sequence
from ctypes import byref, sizeof
from typing import Self

import torch

from tepals.core.blocks import Blocks
from tepals.model import native
from tepals.model.attention.batch import Segment, join, written_slots
from tepals.model.attention.pool import PagePool
from tepals.model.linear.kernels import Native
from tepals.model.runners.fused import FusedBlock, FusedBlocks
from tepals.model.states.codec import as_dtype, encode


class NativeStep:
    """It holds the addresses of the blocks' weights and of the pool, so it must be made anew when either changes."""

    name = "a native step"

    def __init__(self, stack: FusedBlocks, pool: PagePool) -> None:
        library, numbers = native.library(), sorted(map(int, stack.held))
        assert library is not None
        self._library, self._pool, self._first = library, pool, numbers[0]
        self._blocks = (native.Block * len(numbers))(*(_describe(stack.block(number), pool) for number in numbers))
        self._frequencies, self._rotary_gain = stack.rotary.inv_freq.float(), float(stack.rotary.attention_scaling)
        self._scratch = _floats(0, library.tepals_scratch_width(self._blocks))

    @classmethod
    def of(cls, stack: FusedBlocks, pool: PagePool, dtype: torch.dtype) -> Self | None:
        if dtype != torch.float32 or pool.sliding is not None:
            return None
        return cls(stack, pool) if all(_is_native(stack.block(int(number))) for number in stack.held) else None

    def run(self, segments: Sequence[Segment], blocks: Blocks) -> Sequence[torch.Tensor] | None:
        """None for a pass that it cannot take."""
        if any(segment.lora or segment.inputs.prompts is not None for segment in segments):
            return None
        rows, pages, slots, ids, sizes = array("l"), array("l"), array("l"), array("l"), list[int]()
        for segment in segments:
            length = segment.inputs.length
            for nth, table in enumerate(segment.table):
                rows.extend((len(slots) + nth * length, length, segment.position, len(pages)))
                pages.extend(table)
            slots.extend(written_slots(segment))
            ids.extend(_position_ids(segment))
            sizes.append(segment.inputs.rows * length)
        if max(pages) >= self._pool.pages or not len(slots) == len(ids) == sum(sizes):
            raise IndexError("a pass does not match its pages")
        self._pool.copy_pages([copy for segment in segments for copy in segment.copies])
        inputs = (as_dtype(segment.inputs.hidden, torch.float32) for segment in segments)
        hidden = bytearray().join(encode(each).data for each in inputs)
        if len(hidden) != 4 * len(slots) * self._blocks[0].qkv.inputs:
            raise IndexError("a pass does not have the model's hidden size")
        padded = any(segment.inputs.mask is not None for segment in segments)
        mask = join([segment.inputs.attended().flatten() for segment in segments]).contiguous() if padded else None
        if self._scratch.shape[0] < len(slots):
            self._scratch = _floats(len(slots), self._scratch.shape[1])
        states = torch.frombuffer(hidden, dtype=torch.float32)
        work = native.Pass(
            *(len(slots), len(rows) // 4, torch.get_num_threads()),
            *(numbers.buffer_info()[0] for numbers in (rows, pages, slots, ids)),
            *(None if mask is None else mask.data_ptr(), self._pool.attended.data_ptr()),
            *(self._frequencies.data_ptr(), self._rotary_gain, states.data_ptr(), self._scratch.data_ptr()),
        )
        first = byref(self._blocks, (blocks.start - self._first) * sizeof(native.Block))
        self._library.tepals_run(first, len(blocks), byref(work))
        parts = (
            states.split_with_sizes([each.inputs.hidden.numel() for each in segments]) if len(sizes) > 1 else [states]
        )
        return [part.view_as(segment.inputs.hidden) for segment, part in zip(segments, parts, strict=True)]


def _floats(*shape: int) -> torch.Tensor:
    """Whatever defaults the program has given torch."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _position_ids(segment: Segment) -> list[int]:
    if (given := segment.inputs.position_ids) is None:
        return list(range(segment.position, segment.end)) * len(segment.table)
    return [position for row in given.tolist() for position in row]


def _is_native(block: FusedBlock) -> bool:
    library = native.library() if all(type(getattr(each, "kernel", 0)) is Native for each in block.matrices) else None
    return (
        library is not None
        and block.is_silu
        and block.head_size <= native.MAX_HEAD_SIZE
        and block.head_size % native.HEAD_MULTIPLE == block.matrices[-1].in_features % library.tepals_lanes() == 0
    )


def _describe(block: FusedBlock, pool: PagePool) -> native.Block:
    like = _floats(0, block.heads[1], block.head_size)
    cache = (tensor.data_ptr() for tensor in pool.of_block(block.block, like, like))
    heads = native.Heads(*block.heads, block.head_size, block.scoring.scale, *cache)
    matrices = (each.kernel.stored.matrix for each in block.matrices)
    return native.Block(*matrices, *(gain.data_ptr() for gain in block.gains), block.epsilon, heads)
