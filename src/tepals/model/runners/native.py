"""The native step: a whole pass through fused blocks as one call to C, with no Python between the blocks."""

from array import array
from collections import Counter
from collections.abc import Sequence
from ctypes import byref, sizeof

import torch
from torch import nn

from tepals.core.blocks import Blocks
from tepals.model.attention.batch import Segment, prepare_attention
from tepals.model.attention.native import NativeAttention, describe_heads
from tepals.model.attention.pool import PagePool
from tepals.model.families.traits import head_size, sliding_blocks
from tepals.model.linear.autotune import install
from tepals.model.linear.kernels import Native
from tepals.model.native.bindings import Block, Pass, library, why_unavailable
from tepals.model.runners.fused import Fused, FusedBlock, FusedBlocks
from tepals.model.runners.runner import first_obstacle
from tepals.model.settings import Setup
from tepals.model.states.codec import as_dtype, encode


class NativeStep(Fused):
    """It keeps weights in bfloat16 and computes in float32, so it is exact. C holds the weights' addresses."""

    name = "a native step"
    accepts_all = False

    @classmethod
    def obstacle(cls, setup: Setup) -> str | None:
        if setup.device.type != "cpu":
            return f"it needs a CPU, and the device is {setup.device}"
        if obstacle := super().obstacle(setup):
            return obstacle
        config, settings = setup.text_config, setup.settings
        unsupported = {
            f"it has no {settings.quant_type} weights (see --quant_type)": settings.quant_type != "none",
            "it has no sliding window": sliding_blocks(config)[0],
            f"it has no {config.hidden_act} activation": config.hidden_act not in ("silu", "swish"),
            f"it cannot take heads of size {head_size(config)}": not NativeAttention.takes_heads(head_size(config)),
        }
        if obstacle := first_obstacle(unsupported) or why_unavailable():
            return obstacle
        lanes, width = library().tepals_lanes(), config.intermediate_size
        unsuited = {
            f"the MLP's width of {width} is not a multiple of this processor's {lanes} lanes": width % lanes,
            "it keeps weights in bfloat16, and this checkpoint's are not": not setup.fits_bfloat16,
            "it computes in float32 (see --torch_dtype)": settings.dtype != torch.float32,
        }
        return first_obstacle(unsuited)

    @classmethod
    def weight_bytes(cls, setup: Setup) -> float:
        return torch.bfloat16.itemsize

    @classmethod
    def install_kernels(cls, blocks: nn.Module, setup: Setup, model_id: str) -> Counter[str]:
        return install(blocks, Native)

    def __init__(self, setup: Setup, stack: FusedBlocks, pools: Sequence[PagePool]) -> None:
        super().__init__(setup, stack, pools)
        numbers = sorted(map(int, stack.held))
        self._first = numbers[0]
        self._blocks = (Block * len(numbers))(*(_describe(stack.block(number), pools[0]) for number in numbers))
        self._frequencies = stack.rotary.inv_freq.float()
        self._rotary_gain = float(stack.rotary.attention_scaling)
        self._scratch = _floats(0, library().tepals_scratch_width(self._blocks))

    def accepts(self, segment: Segment) -> bool:
        return segment.lora is None and segment.inputs.prompts is None

    def run(self, segments: Sequence[Segment], blocks: Blocks) -> Sequence[torch.Tensor]:
        """It avoids torch where it can: after a pass has flushed the CPU's caches, even a tiny operation is slow."""
        attention = prepare_attention(NativeAttention, segments, self._pools[0], torch.float32)
        tokens = attention.tables.tokens
        ids = array("l", [position for segment in segments for position in _position_ids(segment)])
        hidden = bytearray().join(encode(as_dtype(each.inputs.hidden, torch.float32)).data for each in segments)
        if len(ids) != tokens or len(hidden) != 4 * tokens * self._blocks[0].qkv.inputs:
            raise IndexError("a pass does not match its pages, or the model's hidden size")
        if self._scratch.shape[0] < tokens:
            self._scratch = _floats(tokens, self._scratch.shape[1])
        states = torch.frombuffer(hidden, dtype=torch.float32)
        work = Pass(
            *(attention.tables, torch.get_num_threads()),
            *(ids.buffer_info()[0], self._frequencies.data_ptr(), self._rotary_gain),
            *(states.data_ptr(), self._scratch.data_ptr()),
        )
        first = byref(self._blocks, (blocks.start - self._first) * sizeof(Block))
        library().tepals_run(first, len(blocks), byref(work))
        sizes = [segment.inputs.hidden.numel() for segment in segments]
        parts = states.split_with_sizes(sizes) if len(sizes) > 1 else [states]
        return [part.view_as(segment.inputs.hidden) for segment, part in zip(segments, parts, strict=True)]


def _floats(*shape: int) -> torch.Tensor:
    """An empty float32 tensor on the CPU, whatever defaults the program has given torch."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _position_ids(segment: Segment) -> list[int]:
    if (given := segment.inputs.position_ids) is None:
        return list(range(segment.position, segment.end)) * len(segment.table)
    return [position for row in given.tolist() for position in row]


def _describe(block: FusedBlock, pool: PagePool) -> Block:
    like = _floats(0, block.key_heads, block.head_size)
    heads = describe_heads(block.query_heads, *pool.of_block(block.number, like, like), block.scoring)
    matrices = (each.kernel.stored.matrix for each in block.matrices)
    return Block(*matrices, *(gain.data_ptr() for gain in block.gains), block.epsilon, heads)
