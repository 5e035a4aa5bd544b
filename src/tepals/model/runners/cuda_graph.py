"""Decode steps as CUDA graphs: one launch for a pass, in place of a dozen for each block.

A graph has fixed shapes and addresses, so passes are rounded up to buckets of rows and context, each with its own
buffers. The host sends two small pinned tensors, and waits only for the result.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from tepals.core.blocks import Blocks
from tepals.core.limits import PAGE_TOKENS
from tepals.model.attention.batch import PackedBatch, Segment, join
from tepals.model.attention.pool import PagePool
from tepals.model.attention.sdpa import Group, Scoring, attend
from tepals.model.runners.fused import FusedBlocks

logger = logging.getLogger(__name__)

Compute = Callable[[], torch.Tensor]
Capture = Callable[[Compute], Compute]

MAX_ROWS, LEAST_PAGES = 32, 16
MAX_PART_BUCKETS = 32  # for parts of the span, which clients choose. Those for all of it are few
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # as it sums over another context


def cuda_capture(device: torch.device) -> Capture:
    """Its graphs share their working memory, since only one runs at a time. It is reused only within one stream."""
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(compute: Compute) -> Compute:
        with torch.cuda.device(device):
            graph = torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                compute()  # libraries allocate their workspaces at first use, which a capture forbids
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                output = compute()

        def replay() -> torch.Tensor:
            with torch.cuda.device(device):
                graph.replay()
            return output

        return replay

    return capture


class _Bucket:
    """Stands in for a `PackedBatch`, and works its layout out on the device."""

    loras = None

    def __init__(self, pool: PagePool, rows: int, pages: int, width: int, dtype: torch.dtype) -> None:
        self._pool, self._context = pool, pages * PAGE_TOKENS
        # For each row: its position, its position id, and its pages.
        staged = torch.zeros(rows, width, dtype=dtype), torch.zeros(rows, 2 + pages, dtype=torch.long)
        self._staged = [tensor.pin_memory() if pool.device.type == "cuda" else tensor for tensor in staged]
        self.hidden, self._places = (tensor.to(pool.device, copy=True) for tensor in staged)

    def fill(self, segments: Sequence[Segment]) -> None:
        """Spare rows repeat the first, and so write what it writes."""
        rows, width = self._places.shape
        places = [
            [segment.position, position, *table, *[0] * width][:width]
            for segment in segments
            for (position,), table in zip(
                segment.inputs.positions(segment.position).tolist(), segment.table, strict=True
            )
        ]
        hidden = join([segment.inputs.hidden[:, 0].to(self.hidden.dtype) for segment in segments])
        self._staged[0][: len(places)], self._staged[0][len(places) :] = hidden, hidden[0]
        self._staged[1].copy_(torch.tensor(places + places[:1] * (rows - len(places))))
        self.hidden.copy_(self._staged[0], non_blocking=True)
        self._places.copy_(self._staged[1], non_blocking=True)

    def compute(self, stack: FusedBlocks, blocks: Blocks) -> torch.Tensor:
        position, self.position_ids, pages = self._places[:, :1], self._places[None, :, 1], self._places[:, 2:]
        every = torch.arange(self._context, device=self._pool.device)
        known = every.minimum(position)  # a slot that was never written might hold NaN, which no mask can hide
        slots = pages.gather(1, known // PAGE_TOKENS) * PAGE_TOKENS + known % PAGE_TOKENS
        self._reads, self._writes = slots.flatten(), slots[:, -1]
        self._pool.attended.index_fill_(0, self._writes, True)
        hidden = (every > position) | ~self._pool.attended[slots]
        mask = torch.zeros_like(slots, dtype=self.hidden.dtype).masked_fill_(hidden, -torch.inf)
        self._group = Group(len(slots), 1, self._context, mask[:, None, None])
        return stack.forward(cast(PackedBatch, self), blocks)

    def prompted(self, hidden: torch.Tensor, nth_block: int) -> torch.Tensor:
        return hidden

    def store(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        pairs = zip(self._pool.of_block(block, keys, values), (keys, values), strict=True)
        return tuple(held.index_copy_(0, self._writes, new).index_select(0, self._reads) for held, new in pairs)

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        return attend(self._group, queries, keys, values, scoring)


class GraphedStep:
    name = "CUDA graphs"

    def __init__(self, stack: FusedBlocks, pool: PagePool, dtype: torch.dtype, capture: Capture) -> None:
        self._stack, self._pool, self._dtype, self._capture = stack, pool, dtype, capture
        self._buckets: dict[tuple[int, int, Blocks], tuple[_Bucket, Compute]] = {}
        self._failed = False

    def run(self, segments: Sequence[Segment], blocks: Blocks) -> Sequence[torch.Tensor] | None:
        """None for a pass that fits no bucket."""
        if self._failed or not all(map(_is_plain_decode, segments)):
            return None
        sizes, longest = [len(each.table) for each in segments], max(len(each.table[0]) for each in segments)
        rows, pages = _power_of_two(sum(sizes)), _power_of_two(max(longest, LEAST_PAGES))
        if (key := (rows, pages, blocks)) not in self._buckets:
            # Gathering the contexts may take no more memory than it does in an uncaptured pass.
            if rows > MAX_ROWS or rows * pages > 2 * self._pool.pages or not self._has_room_for(blocks):
                return None
            try:
                self._buckets[key] = self._new_bucket(segments, *key)
            except (torch.OutOfMemoryError, FloatingPointError):  # a later pass may do better
                return None
            except RuntimeError as error:
                logger.warning("Steps will run uncaptured, as a graph cannot be used: %s", error)
                self._failed = True
                return None
        bucket, replay = self._buckets[key]
        bucket.fill(segments)
        return replay()[: sum(sizes), None].to("cpu", copy=True).split_with_sizes(sizes)

    def _has_room_for(self, blocks: Blocks) -> bool:
        whole = len(self._stack.held)
        return len(blocks) == whole or sum(len(each) < whole for *_, each in self._buckets) < MAX_PART_BUCKETS

    def _new_bucket(
        self, segments: Sequence[Segment], rows: int, pages: int, blocks: Blocks
    ) -> tuple[_Bucket, Compute]:
        """A pass writes only at its own positions, so it can be run once more as a check."""
        batch = PackedBatch(segments, [self._pool], 0, self._dtype, cached=True)
        expected = torch.cat(batch.unpack(self._stack.forward(batch, blocks)))[:, 0].float()
        if not 0 < float(expected.norm()) < torch.inf:
            raise FloatingPointError("nothing can be checked against this pass")
        bucket = _Bucket(self._pool, rows, pages, expected.shape[1], self._dtype)
        bucket.fill(segments)
        replay = self._capture(lambda: bucket.compute(self._stack, blocks))
        error = float((replay()[: len(expected)] - expected).norm() / expected.norm())
        if not error <= _TOLERANCE[self._dtype]:
            raise RuntimeError(f"it differs from the uncaptured step by {error:.1e}")
        return bucket, replay


def _is_plain_decode(segment: Segment) -> bool:
    extras: list[Any] = [segment.lora, segment.inputs.prompts, segment.inputs.mask]
    return segment.inputs.length == 1 and not segment.copies and all(extra is None for extra in extras)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
