"""Builds a span a few blocks at a time, so that it never takes much more memory than it ends with."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from tepals.core.blocks import Blocks
from tepals.core.errors import CheckpointError
from tepals.core.limits import PAGE_TOKENS
from tepals.model.checkpoint import Checkpoint
from tepals.model.families import family_of
from tepals.model.fused import FusedBlocks
from tepals.model.inputs import Inputs
from tepals.model.kernels import KERNELS, Kernel
from tepals.model.packing import Segment
from tepals.model.parallel import ParallelBlocks
from tepals.model.quantized import QUANTIZED
from tepals.model.sizing import BlockSize
from tepals.model.span import Span, SpanSettings
from tepals.model.stock import StockBlocks
from tepals.model.tuning import BLOCK_WORKLOAD, release_memory, tune

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 6
# The relative error that rounding alone can explain after a few dozen blocks.
_PROBE_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@torch.no_grad()
def load_span(checkpoint: Checkpoint, settings: SpanSettings, previous: Span | None = None) -> Span:
    """Loads a span that has given transformers' own answer on a short probe.

    It takes over the blocks that it shares with `previous`, and frees the others.
    """
    config, span, kept = checkpoint.config(), None, []
    if previous is not None:
        kept = [block for block in previous.settings.blocks.indices if block in settings.blocks.indices]
        previous.keep_only(kept)
        span = Span(config, replace(settings, tuned=previous.settings.tuned), previous.stack, previous.kernels)
        settings = span.settings
    together = BlockSize.of(config, settings.dtype).loaded_together
    for missing in settings.blocks.gaps(Blocks(block, block + 1) for block in kept):
        for part in missing.split(-(-len(missing) // together)):
            release_memory()
            loaded, error = _load_and_probe(checkpoint, replace(settings, blocks=part, cache_tokens=PAGE_TOKENS))
            if not error <= _PROBE_TOLERANCE[settings.dtype]:
                logger.warning("The path of %s differs from transformers by %.1e", loaded.path, error)
                if span is not None:
                    span.keep_only([])
                return _load_plain(checkpoint, settings)
            if span is None:
                span = Span(config, settings, loaded.stack, Counter())
            span.absorb(loaded)
    assert span is not None
    _probe(span, _probe_states(span))  # allocates the cache now, so that a lack of room is not found by a session
    release_memory()
    return span


def _load_plain(checkpoint: Checkpoint, settings: SpanSettings) -> Span:
    if not settings.tuned:
        raise CheckpointError(
            f"Blocks {settings.blocks} of {checkpoint.source} do not give transformers' results in {settings.dtype} "
            f"on {settings.devices[0]}. Try --torch_dtype float32"
        )
    return load_span(checkpoint, replace(settings, tuned=False))


def _load_and_probe(checkpoint: Checkpoint, settings: SpanSettings) -> tuple[Span, float]:
    config, blocks = checkpoint.config(), settings.blocks
    first, *others = settings.devices
    stock = StockBlocks.load(checkpoint, config, blocks, settings.dtype).to(first)
    span, family = Span(config, settings, stock, Counter()), family_of(config.model_type)
    hidden = _probe_states(span)
    expected = stock.reference(hidden.to(first), blocks).cpu().float()
    if others:
        span.stack = ParallelBlocks(stock, settings.devices)
    elif settings.tuned and family.fusable:
        span.stack = FusedBlocks(stock)

    def install(rivals: Sequence[type[Kernel]]) -> None:
        for held in span.held:
            span.kernels.update(tune(held, checkpoint.fingerprint, BLOCK_WORKLOAD, rivals))

    quantized = QUANTIZED.get(settings.quant_type)
    if not quantized and settings.tuned and not (family.ill_conditioned and settings.dtype == torch.float32):
        install(KERNELS)
    error = float((_probe(span, hidden) - expected).norm() / expected.norm())
    # Quantising comes after the probe, which could not tell its loss from a fault. Each matrix has its own check.
    if quantized:
        install(quantized)
    return span, error


def _probe_states(span: Span) -> torch.Tensor:
    noise = torch.randn(1, _PROBE_TOKENS, span.config.hidden_size, generator=torch.Generator().manual_seed(0))
    return noise.to(span.settings.dtype)


def _probe(span: Span, hidden: torch.Tensor) -> torch.Tensor:
    """A prefill, then a decode step."""
    steps = [Segment(Inputs(hidden[:, :-1]), 0, [[0]]), Segment(Inputs(hidden[:, -1:]), _PROBE_TOKENS - 1, [[0]])]
    return torch.cat([span.run([step], span.settings.blocks)[0] for step in steps], 1)
