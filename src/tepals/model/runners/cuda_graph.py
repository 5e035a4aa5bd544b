"""Decode steps as CUDA graphs: one launch for a pass, in place of a dozen for each block.

A graph has fixed shapes and addresses, so passes are rounded up to buckets of rows and context, each with its own
buffers. The host sends two small pinned tensors, and waits only for the result.
"""

import logging
from collections.abc import Callable, Sequence

import torch

from tepals.core.blocks import Blocks
from tepals.core.limits import PAGE_TOKENS
from tepals.model.attention.backend import AttentionBackend, Scoring
from tepals.model.attention.batch import Segment, join
from tepals.model.attention.pool import PagePool
from tepals.model.attention.sdpa import Group, attend
from tepals.model.families.traits import has_experts, sliding_blocks
from tepals.model.runners.fused import Fused
from tepals.model.runners.fused_block import FusedBlocks
from tepals.model.runners.runner import first_obstacle
from tepals.model.settings import Setup

logger = logging.getLogger(__name__)

Compute = Callable[[], torch.Tensor]
Capture = Callable[[Compute], Compute]

MAX_ROWS, LEAST_PAGES = 32, 16
MAX_PART_BUCKETS = 32  # for parts of the span, which clients choose freely. Those for all of it are few
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # as it sums over another context


def cuda_capture(device: torch.device) -> Capture:
    """Returns a function that captures graphs. They share one memory pool and one stream, as one runs at a time."""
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


class _Bucket(AttentionBackend):
    """The fixed buffers of one graph. As its attention backend, it works out slots and masks on the device."""

    def __init__(self, pool: PagePool, rows: int, pages: int, width: int, dtype: torch.dtype) -> None:
        self._pool = pool
        self._context = pages * PAGE_TOKENS
        # For each row: its hidden state; and its position, its position id and its pages.
        staged = torch.zeros(rows, width, dtype=dtype), torch.zeros(rows, 2 + pages, dtype=torch.long)
        self._staged = [tensor.pin_memory() if pool.device.type == "cuda" else tensor for tensor in staged]
        self._hidden, self._places = (tensor.to(pool.device, copy=True) for tensor in staged)

    def fill(self, segments: Sequence[Segment]) -> None:
        """Copies a pass's inputs to the device. Spare rows repeat the first, and so write what it writes."""
        rows, width = self._places.shape
        places = [
            [segment.position, position, *table, *[0] * width][:width]
            for segment in segments
            for (position,), table in zip(
                segment.inputs.positions(segment.position).tolist(), segment.table, strict=True
            )
        ]
        hidden = join([segment.inputs.hidden[:, 0].to(self._hidden.dtype) for segment in segments])
        self._staged[0][: len(places)], self._staged[0][len(places) :] = hidden, hidden[0]
        self._staged[1].copy_(torch.tensor(places + places[:1] * (rows - len(places))))
        self._hidden.copy_(self._staged[0], non_blocking=True)
        self._places.copy_(self._staged[1], non_blocking=True)

    def compute(self, stack: FusedBlocks, blocks: Blocks) -> torch.Tensor:
        """The work that is captured."""
        position, position_ids, pages = self._places[:, :1], self._places[:, 1], self._places[:, 2:]
        every = torch.arange(self._context, device=self._pool.device)
        known = every.minimum(position)  # a slot that was never written might hold NaN, which no mask can hide
        slots = pages.gather(1, known // PAGE_TOKENS) * PAGE_TOKENS + known % PAGE_TOKENS
        self._reads, self._writes = slots.flatten(), slots[:, -1]
        self._pool.attended.index_fill_(0, self._writes, True)
        unseen = (every > position) | ~self._pool.attended[slots]
        mask = torch.zeros_like(slots, dtype=self._hidden.dtype).masked_fill_(unseen, -torch.inf)
        self._group = Group(len(slots), 1, self._context, mask[:, None, None])
        return stack.forward(self._hidden, position_ids, blocks, lambda _: self)

    def store(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        all_keys, all_values = self._pool.of_block(block, keys, values)
        all_keys.index_copy_(0, self._writes, keys)
        all_values.index_copy_(0, self._writes, values)
        return all_keys.index_select(0, self._reads), all_values.index_select(0, self._reads)

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        return attend(self._group, queries, keys, values, scoring)


class CudaGraphs(Fused):
    """Decode steps that fit no bucket run uncaptured."""

    name = "CUDA graphs"
    accepts_all = False

    @classmethod
    def obstacle(cls, setup: Setup) -> str | None:
        if setup.device.type != "cuda":
            return f"they need CUDA, and the device is {setup.device}"
        obstacles = {
            "they have no sliding window": sliding_blocks(setup.config)[0],
            "choosing experts makes the host wait, which a graph cannot": has_experts(setup.config),
            "bitsandbytes' int8 product makes the host wait, which a graph cannot": setup.settings.quant_type == "int8",
        }
        return super().obstacle(setup) or first_obstacle(obstacles)

    def __init__(
        self, setup: Setup, stack: FusedBlocks, pools: Sequence[PagePool], capture: Capture | None = None
    ) -> None:
        super().__init__(setup, stack, pools)
        self._capture = capture or cuda_capture(pools[0].device)
        self._buckets: dict[tuple[int, int, Blocks], tuple[_Bucket, Compute]] = {}  # by rows, pages and blocks
        self._failed = False

    def accepts(self, segment: Segment) -> bool:
        extras = segment.lora, segment.inputs.prompts, segment.inputs.mask
        is_plain_decode = segment.inputs.length == 1 and not segment.copies and all(each is None for each in extras)
        return is_plain_decode and not self._failed

    def run(self, segments: Sequence[Segment], blocks: Blocks) -> Sequence[torch.Tensor]:
        sizes, longest = [len(each.table) for each in segments], max(len(each.table[0]) for each in segments)
        key = _power_of_two(sum(sizes)), _power_of_two(max(longest, LEAST_PAGES)), blocks
        if key not in self._buckets and self._has_room_for(*key):
            try:
                self._buckets[key] = self._new_bucket(segments, *key)
            except (torch.OutOfMemoryError, FloatingPointError):  # a later pass may do better
                pass
            except RuntimeError as error:
                logger.warning("Steps will run uncaptured, as a graph cannot be used: %s", error)
                self._failed = True
        if key not in self._buckets:
            return super().run(segments, blocks)
        bucket, replay = self._buckets[key]
        bucket.fill(segments)
        return replay()[: sum(sizes), None].to("cpu", copy=True).split_with_sizes(sizes)

    def _has_room_for(self, rows: int, pages: int, blocks: Blocks) -> bool:
        # Gathering the contexts may take no more memory than it does in an uncaptured pass.
        if rows > MAX_ROWS or rows * pages > 2 * self._pools[0].pages:
            return False
        whole = len(self._stack.held)
        return len(blocks) == whole or sum(len(each) < whole for *_, each in self._buckets) < MAX_PART_BUCKETS

    def _new_bucket(
        self, segments: Sequence[Segment], rows: int, pages: int, blocks: Blocks
    ) -> tuple[_Bucket, Compute]:
        """Captures a graph, and checks it on this pass. That writes only at its own positions, so it can run again."""
        expected = torch.cat(list(super().run(segments, blocks)))[:, 0].float()
        if not 0 < float(expected.norm()) < torch.inf:
            raise FloatingPointError("nothing can be checked against this pass")
        dtype = self._setup.settings.dtype
        bucket = _Bucket(self._pools[0], rows, pages, expected.shape[1], dtype)
        bucket.fill(segments)
        replay = self._capture(lambda: bucket.compute(self._stack, blocks))
        error = float((replay()[: len(expected)].cpu() - expected).norm() / expected.norm())
        if not error <= _TOLERANCE[dtype]:
            raise RuntimeError(f"it differs from the uncaptured step by {error:.1e}")
        return bucket, replay


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
