"""Builds a span a few blocks at a time, so that it never takes much more memory than it ends with."""

import logging
from collections import Counter
from dataclasses import replace

import torch

from tepals.core.blocks import Blocks
from tepals.core.errors import CheckpointError
from tepals.core.limits import PAGE_TOKENS
from tepals.model.checkpoint import Checkpoint
from tepals.model.families import family_of
from tepals.model.fused import FusedBlocks
from tepals.model.inputs import Inputs
from tepals.model.packing import Segment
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
            span.stack.held.update(dict(loaded.stack.held.items()))
            span.kernels.update(loaded.kernels)
    assert span is not None
    _probe(span, _probe_states(span))  # allocates the cache now, so that a lack of room is not found by a session
    release_memory()
    return span


def _load_plain(checkpoint: Checkpoint, settings: SpanSettings) -> Span:
    if not settings.tuned:
        raise CheckpointError(
            f"Blocks {settings.blocks} of {checkpoint.source} do not give transformers' results in {settings.dtype} "
            f"on {settings.device}. Try --torch_dtype float32"
        )
    return load_span(checkpoint, replace(settings, tuned=False))


def _load_and_probe(checkpoint: Checkpoint, settings: SpanSettings) -> tuple[Span, float]:
    config, blocks = checkpoint.config(), settings.blocks
    stock = StockBlocks.load(checkpoint, config, blocks, settings.dtype).to(settings.device)
    span = Span(config, settings, stock, Counter())
    hidden = _probe_states(span)
    expected = stock.reference(hidden.to(settings.device), blocks).cpu().float()

    family = family_of(config.model_type)
    if settings.tuned and family.fusable:
        span.stack = FusedBlocks(stock)
    if settings.tuned and not (family.ill_conditioned and settings.dtype == torch.float32):
        span.kernels = tune(span.stack, checkpoint.fingerprint, BLOCK_WORKLOAD)
    return span, float((_probe(span, hidden) - expected).norm() / expected.norm())


def _probe_states(span: Span) -> torch.Tensor:
    noise = torch.randn(1, _PROBE_TOKENS, span.config.hidden_size, generator=torch.Generator().manual_seed(0))
    return noise.to(span.settings.dtype)


def _probe(span: Span, hidden: torch.Tensor) -> torch.Tensor:
    """A prefill, then a decode step."""
    steps = [Segment(Inputs(hidden[:, :-1]), 0, [[0]]), Segment(Inputs(hidden[:, -1:]), _PROBE_TOKENS - 1, [[0]])]
    return torch.cat([span.run([step], span.settings.blocks)[0] for step in steps], 1)
