"""A span: some of a model's blocks, with their cache, on one device."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig

from tepals.core.blocks import Blocks
from tepals.core.errors import CheckpointError, InvalidRequestError
from tepals.core.pages import pages_for
from tepals.core.text import one_line
from tepals.model.cache import PagePool
from tepals.model.checkpoint import Checkpoint
from tepals.model.families import family_of
from tepals.model.fused import FusedBlocks
from tepals.model.inputs import Inputs
from tepals.model.packing import PackedBatch, Segment
from tepals.model.stock import StockBlocks
from tepals.model.tuning import BLOCK_WORKLOAD, release_memory, tune

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 6
# The relative error that rounding alone can explain after a few dozen blocks.
_PROBE_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclass(frozen=True, kw_only=True)
class SpanSettings:
    blocks: Blocks
    device: torch.device
    dtype: torch.dtype
    cache_tokens: int
    tuned: bool = True


class Span:
    def __init__(self, config: PreTrainedConfig, settings: SpanSettings, stack: nn.Module, path: str) -> None:
        self.config, self.settings, self.stack = config, settings, stack
        self.path = path  # how it computes, in words
        self.pool = PagePool(pages_for(settings.cache_tokens), settings.device)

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


def load_span(checkpoint: Checkpoint, settings: SpanSettings) -> Span:
    """Loads a span that has given transformers' own answer on a short probe."""
    for tuned in (True, False) if settings.tuned else (False,):
        span, error = _load_and_probe(checkpoint, settings, tuned)
        if error <= _PROBE_TOLERANCE[settings.dtype]:
            release_memory()
            return span
        logger.warning("The path of %s differs from transformers by %.1e, and will not be used", span.path, error)
        del span
    raise CheckpointError(
        f"Blocks {settings.blocks} of {checkpoint.source} do not give transformers' results in {settings.dtype} "
        f"on {settings.device}. Try --torch_dtype float32"
    )


@torch.no_grad()
def _load_and_probe(checkpoint: Checkpoint, settings: SpanSettings, tuned: bool) -> tuple[Span, float]:
    config, blocks = checkpoint.config(), settings.blocks
    stock = StockBlocks.load(checkpoint, config, blocks, settings.dtype).to(settings.device)
    hidden = torch.randn(1, _PROBE_TOKENS, config.hidden_size, generator=torch.Generator().manual_seed(0))
    hidden = hidden.to(settings.dtype)
    expected = stock.reference(hidden.to(settings.device), blocks).cpu().float()

    family = family_of(config.model_type)
    fused = tuned and family.fusable
    raced = tuned and not (family.ill_conditioned and settings.dtype == torch.float32)
    stack = FusedBlocks(stock, blocks) if fused else stock
    kernels = " and ".join(tune(stack, checkpoint.fingerprint, BLOCK_WORKLOAD)) if raced else "plain"
    span = Span(config, settings, stack, f"{'fused' if fused else 'stock'} layers on {kernels} kernels")

    steps = [(0, _PROBE_TOKENS - 1), (_PROBE_TOKENS - 1, _PROBE_TOKENS)]
    outputs = [span.run([Segment(Inputs(hidden[:, start:end]), start, [[0]])], blocks)[0] for start, end in steps]
    return span, float((torch.cat(outputs, 1) - expected).norm() / expected.norm())
