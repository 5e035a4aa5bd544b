"""Builds a span a few blocks at a time, so that it never takes much more memory than it ends with."""

import copy
import itertools
import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tepals.core.blocks import Blocks
from tepals.core.errors import CheckpointError
from tepals.core.limits import PAGE_TOKENS
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.families.verify import family_of
from tepals.model.linear.autotune import BLOCK_WORKLOAD, linear_places, release_memory, tune
from tepals.model.linear.kernels import Native
from tepals.model.linear.quantized import QUANTIZED
from tepals.model.native.panels import fits_bfloat16
from tepals.model.runners.hf_paged import StockBlocks
from tepals.model.runners.select import select
from tepals.model.settings import Setup, SpanSettings
from tepals.model.sizing import BlockSize
from tepals.model.span import Span, blocks_in
from tepals.model.states.inputs import Inputs

logger = logging.getLogger(__name__)

_PREFILL_TOKENS, _PROBE_TOKENS = 5, 8
# The relative error that rounding alone can explain after a few dozen blocks.
_PROBE_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@torch.no_grad()
def load_span(checkpoint: Checkpoint, settings: SpanSettings, previous: Span | None = None) -> Span:
    """Loads a span, each of whose runners has given transformers' own answer on a short probe.

    It takes over the blocks that it shares with `previous`, and frees the others.
    """
    span, kept = None, []
    if previous is not None:
        kept = [block for block in previous.settings.blocks.indices if block in settings.blocks.indices]
        previous.keep_only(kept)
        settings = replace(settings, tuned=previous.settings.tuned)
        span = Span(replace(previous.setup, settings=settings), previous.stack, previous.kernels)
    together = BlockSize.of(Setup.nominal(checkpoint.config(), settings.dtype)).loaded_together
    for missing in settings.blocks.gaps(Blocks(block, block + 1) for block in kept):
        for part in missing.split(-(-len(missing) // together)):
            release_memory()
            loaded, error = _load_and_probe(checkpoint, replace(settings, blocks=part, cache_tokens=PAGE_TOKENS))
            if not error <= _PROBE_TOLERANCE[settings.dtype]:
                logger.warning("The path of %s differs from transformers by %.1e", loaded.path, error)
                if span is not None:
                    span.keep_only([])
                return _load_untuned(checkpoint, settings)
            span = span or Span(replace(loaded.setup, settings=settings), loaded.stack)
            span.absorb(loaded)
    assert span is not None
    _probe(span, _probe_states(span.setup))  # allocates the cache now, so that no session finds a lack of room
    release_memory()
    return span


def tuned_span(setup: Setup, stack: nn.Module, model_id: str) -> Span:
    """Puts loaded blocks on the kernels that their quickest runner wants. `model_id` keys the autotuner's memory."""
    settings = setup.settings
    if settings.tuned and settings.dtype == torch.float32 and all(map(Native.is_available, settings.devices)):
        fits = all(fits_bfloat16(getattr(*place).weight) for place in linear_places(stack))
        setup = replace(setup, fits_bfloat16=fits)
    runner = select(setup).quickest
    return Span(
        setup, stack, sum((runner.install_kernels(held, setup, model_id) for held in blocks_in(stack)), Counter())
    )


def _load_untuned(checkpoint: Checkpoint, settings: SpanSettings) -> Span:
    if not settings.tuned:
        raise CheckpointError(
            f"Blocks {settings.blocks} of {checkpoint.source} do not give transformers' results in {settings.dtype} "
            f"on {settings.devices[0]}. Try --torch_dtype float32"
        )
    return load_span(checkpoint, replace(settings, tuned=False))


def _load_and_probe(checkpoint: Checkpoint, settings: SpanSettings) -> tuple[Span, float]:
    """Returns a span of a few blocks, and the largest relative error among its runners."""
    setup = Setup.of(checkpoint.config(), family_of(checkpoint), settings)
    stock = StockBlocks.load(checkpoint, setup.config, setup.family, settings.blocks, settings.dtype).to(setup.device)
    hidden = _probe_states(setup)
    expected = stock.reference(hidden.to(setup.device), settings.blocks).cpu().float()
    span = tuned_span(setup, select(setup).quickest.arrange(stock, setup), checkpoint.fingerprint)
    errors = []
    for nth in range(len(span.runners)):
        (slower := copy.copy(span)).runners = span.runners[nth:]
        by_token = ((_probe(slower, hidden) - expected).norm(dim=2) / expected.norm(dim=2))[0]
        # The medians of the prefill and of the decoding: rounding may send one token to another expert.
        errors += [part.median() for part in by_token.tensor_split([_PREFILL_TOKENS])]
    # Quantising comes after the probe, which could not tell its loss from a fault. Each matrix has its own check.
    if quantized := QUANTIZED.get(settings.quant_type):
        for held in blocks_in(span.stack):
            span.kernels.update(tune(held, checkpoint.fingerprint, BLOCK_WORKLOAD, quantized))
    return span, float(torch.stack(errors).max())


def _probe_states(setup: Setup) -> torch.Tensor:
    noise = torch.randn(1, _PROBE_TOKENS, setup.config.hidden_size, generator=torch.Generator().manual_seed(0))
    return noise.to(setup.settings.dtype)


def _probe(span: Span, hidden: torch.Tensor) -> torch.Tensor:
    """Runs a prefill, and then decode steps."""
    edges, memory = [0, *range(_PREFILL_TOKENS, _PROBE_TOKENS + 1)], dict[str, Any]()
    steps = [Segment(Inputs(hidden[:, a:b]), a, [[0]], memory=memory) for a, b in itertools.pairwise(edges)]
    return torch.cat([span.run([step], span.settings.blocks)[0] for step in steps], 1)
