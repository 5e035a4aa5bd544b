"""A span: some of a model's blocks, with their cache."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import PreTrainedConfig

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.pages import pages_for, sliding_tokens
from tepals.core.sanitize import one_line
from tepals.model.attention.batch import PackedBatch, Segment
from tepals.model.attention.pool import PagePool, SlidingPool
from tepals.model.families.traits import Family, sliding_blocks
from tepals.model.lora.lora import Lora
from tepals.model.runners.cuda_graph import GraphedStep, cuda_capture
from tepals.model.runners.fused import FusedBlocks
from tepals.model.runners.hf_cache import run_alone, run_uncached, state_bytes
from tepals.model.runners.hf_paged import StockBlocks
from tepals.model.runners.native import NativeStep
from tepals.model.runners.tensor_parallel import ParallelBlocks
from tepals.model.sizing import BlockSize
from tepals.model.states.codec import as_dtype
from tepals.model.states.inputs import Inputs

Stack = StockBlocks | FusedBlocks | ParallelBlocks
_STACK_NAMES = {StockBlocks: "stock", FusedBlocks: "fused", ParallelBlocks: "parallel"}


@dataclass(frozen=True, kw_only=True)
class SpanSettings:
    blocks: Blocks
    devices: tuple[torch.device, ...]  # several share each block
    dtype: torch.dtype
    cache_tokens: int
    quant_type: str = "none"
    tuned: bool = True


class Span:
    def __init__(
        self, config: PreTrainedConfig, settings: SpanSettings, family: Family, stack: Stack, kernels: Counter[str]
    ) -> None:
        self.config, self.settings, self.family, self.stack, self.kernels = config, settings, family, stack, kernels
        self.resize_cache(settings.cache_tokens)

    @property
    def path(self) -> str:
        """How it computes, in words."""
        layers = f"{_STACK_NAMES[type(self.stack)]} layers on {' and '.join(sorted(self.kernels)) or 'plain'} kernels"
        if self._captured is not None:
            return f"{layers}, with {self._captured.name}"
        return layers if self.family.cache == "paged" else f"{layers}, a session at a time"

    @property
    def held(self) -> list[nn.ModuleDict]:
        """Each device's blocks, by their numbers."""
        return [part.held for part in self.stack.modules() if isinstance(part, StockBlocks | FusedBlocks)]

    @torch.inference_mode()
    def state_tokens(self) -> int | None:
        """For a family that is not paged: the share of the cache that a row takes before it has any length."""
        if self.family.cache == "paged" or not isinstance(self.stack, StockBlocks):
            return None
        blocks, dtype = self.settings.blocks, self.settings.dtype
        held = state_bytes(self.stack, blocks, self.settings.devices[0], dtype)
        return held // (len(blocks) * BlockSize.of(self.config, dtype).cache_token)

    def resize_cache(self, tokens: int) -> None:
        """Starts an empty cache. The first pass allocates it."""
        self.settings = replace(self.settings, cache_tokens=tokens)
        self._captured: NativeStep | GraphedStep | None = None
        window, sliding = sliding_blocks(self.config)
        sliding_pages = pages_for(sliding_tokens(tokens, window))
        self.pools = [
            PagePool(
                pages_for(tokens),
                device,
                SlidingPool(PagePool(sliding_pages, device), window, sliding)
                if window and self.family.cache == "paged"
                else None,
            )
            for device in self.settings.devices
        ]

    def capture(self) -> None:
        """Once the blocks and the cache are final: lets the passes that can do so skip the Python between blocks."""
        if isinstance(stack := self.stack, FusedBlocks):
            pool, dtype = self.pools[0], self.settings.dtype
            if pool.device.type == "cuda" and pool.sliding is None and self.settings.quant_type != "int8":  # int8 syncs
                self._captured = GraphedStep(stack, pool, dtype, cuda_capture(pool.device))
            else:
                self._captured = NativeStep.of(stack, pool, dtype)

    def absorb(self, other: "Span") -> None:
        """Takes the blocks of a span that was built the same way."""
        self.kernels.update(other.kernels)
        for own, theirs in zip(self.held, other.held, strict=True):
            own.update(dict(theirs.items()))

    def keep_only(self, blocks: Collection[int]) -> None:
        """Frees the cache, and every other block."""
        self.pools.clear()
        self._captured = None
        for held in self.held:
            for name in set(held) - set(map(str, blocks)):
                del held[name]

    def run(self, segments: Sequence[Segment], blocks: Blocks) -> list[torch.Tensor]:
        """One pass. Each output is on the CPU, in the dtype of its input."""
        with torch.inference_mode():
            outputs = self._captured.run(segments, blocks) if self._captured else None
            outputs = outputs or self._run_uncaptured(segments, blocks)
        return [
            as_dtype(output, segment.inputs.hidden.dtype) for segment, output in zip(segments, outputs, strict=True)
        ]

    def _run_uncaptured(self, segments: Sequence[Segment], blocks: Blocks) -> list[torch.Tensor]:
        if self.family.cache != "paged" and isinstance(self.stack, StockBlocks):
            how = blocks, self.settings.devices[0], self.settings.dtype, self.family.cache == "stepwise"
            return [run_alone(self.stack, segment, *how).cpu() for segment in segments]
        return self._run_packed(segments, blocks, cached=True)

    def run_uncached(self, inputs: Inputs, lora: Lora | None, blocks: Blocks) -> torch.Tensor:
        """Whole sequences, under the caller's autograd mode. The output stays on the span's device, in its dtype."""
        segment = Segment(inputs, 0, [], lora=lora)
        if self.family.cache != "paged" and isinstance(self.stack, StockBlocks):
            return run_uncached(self.stack, segment, blocks, self.settings.devices[0], self.settings.dtype)
        return self._run_packed([segment], blocks, cached=False)[0]

    def _run_packed(self, segments: Sequence[Segment], blocks: Blocks, cached: bool) -> list[torch.Tensor]:
        shards = range(len(self.pools))
        batches = [PackedBatch(segments, self.pools, shard, self.settings.dtype, cached) for shard in shards]
        hidden = self.stack(*batches, blocks=blocks)
        return batches[0].unpack(hidden.cpu() if cached else hidden)


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InvalidRequestError(
            f"The device {name!r} cannot be used ({one_line(str(error), 120)}). Try --device cpu"
        ) from None
    return device
