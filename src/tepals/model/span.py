"""A span: some of a model's blocks, with their cache, on one device."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.pages import pages_for
from tepals.core.text import one_line
from tepals.model.cache import PagePool
from tepals.model.fused import FusedBlocks
from tepals.model.packing import PackedBatch, Segment
from tepals.model.stock import StockBlocks


@dataclass(frozen=True, kw_only=True)
class SpanSettings:
    blocks: Blocks
    device: torch.device
    dtype: torch.dtype
    cache_tokens: int
    tuned: bool = True


class Span:
    def __init__(
        self, config: PreTrainedConfig, settings: SpanSettings, stack: StockBlocks | FusedBlocks, kernels: Counter[str]
    ) -> None:
        self.config, self.settings, self.stack, self.kernels = config, settings, stack, kernels
        self.pool = PagePool(pages_for(settings.cache_tokens), settings.device)

    @property
    def path(self) -> str:
        """How it computes, in words."""
        layers = "fused" if isinstance(self.stack, FusedBlocks) else "stock"
        return f"{layers} layers on {' and '.join(sorted(self.kernels)) or 'plain'} kernels"

    def keep_only(self, blocks: Collection[int]) -> None:
        """Frees the cache, and every other block."""
        self.pool.blocks.clear()
        for name in set(self.stack.held) - set(map(str, blocks)):
            del self.stack.held[name]

    @torch.inference_mode()
    def run(self, segments: Sequence[Segment], blocks: Blocks) -> list[torch.Tensor]:
        """One pass. Each output is on the CPU, in the dtype of its input."""
        batch = PackedBatch(segments, self.pool, self.settings.dtype)
        outputs = batch.unpack(self.stack(batch, blocks).cpu())
        return [output.to(segment.inputs.hidden.dtype) for segment, output in zip(segments, outputs, strict=True)]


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
