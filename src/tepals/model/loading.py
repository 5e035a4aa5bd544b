"""Builds a span a few blocks at a time, so that it never takes much more memory than it ends with."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tepals.core.blocks import Blocks
from tepals.core.errors import CheckpointError
from tepals.core.limits import PAGE_TOKENS
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.checkpoint.prequantized import stays_quantized
from tepals.model.families.traits import Family, is_fusable, traits_of
from tepals.model.families.verify import family_of
from tepals.model.linear.autotune import BLOCK_WORKLOAD, release_memory, tune
from tepals.model.linear.kernels import KERNELS, Kernel
from tepals.model.linear.quantized import QUANTIZED
from tepals.model.runners.fused import FusedBlocks
from tepals.model.runners.hf_paged import StockBlocks
from tepals.model.runners.tensor_parallel import ParallelBlocks
from tepals.model.sizing import BlockSize
from tepals.model.span import Span, SpanSettings
from tepals.model.states.inputs import Inputs

logger = logging.getLogger(__name__)

_PREFILL_TOKENS, _PROBE_TOKENS = 5, 8
# The relative error that rounding alone can explain after a few dozen blocks.
_PROBE_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@torch.no_grad()
def load_span(checkpoint: Checkpoint, settings: SpanSettings, previous: Span | None = None) -> Span:
    """Loads a span that has given transformers' own answer on a short probe.

    It takes over the blocks that it shares with `previous`, and frees the others.
    """
    config, family, span, kept = checkpoint.config(), family_of(checkpoint), None, []
    if previous is not None:
        kept = [block for block in previous.settings.blocks.indices if block in settings.blocks.indices]
        previous.keep_only(kept)
        span = Span(config, replace(settings, tuned=previous.settings.tuned), family, previous.stack, previous.kernels)
        settings = span.settings
    together = BlockSize.of(config, settings.dtype).loaded_together
    for missing in settings.blocks.gaps(Blocks(block, block + 1) for block in kept):
        for part in missing.split(-(-len(missing) // together)):
            release_memory()
            loaded, error = _load_and_probe(
                checkpoint, family, replace(settings, blocks=part, cache_tokens=PAGE_TOKENS)
            )
            if not error <= _PROBE_TOLERANCE[settings.dtype]:
                logger.warning("The path of %s differs from transformers by %.1e", loaded.path, error)
                if span is not None:
                    span.keep_only([])
                return _load_plain(checkpoint, settings)
            if span is None:
                span = Span(config, settings, family, loaded.stack, Counter())
            span.absorb(loaded)
    assert span is not None
    span.capture()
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


def _load_and_probe(checkpoint: Checkpoint, family: Family, settings: SpanSettings) -> tuple[Span, float]:
    config, blocks = checkpoint.config(), settings.blocks
    first, *others = settings.devices
    stock = StockBlocks.load(checkpoint, config, family, blocks, settings.dtype).to(first)
    span, traits = Span(config, settings, family, stock, Counter()), traits_of(config.get_text_config(decoder=True))
    tuned = settings.tuned and not stays_quantized(config)
    hidden = _probe_states(span)
    expected = stock.reference(hidden.to(first), blocks).cpu().float()
    if others:
        span.stack = ParallelBlocks(stock, settings.devices)
    elif tuned and is_fusable(config) and family.cache == "paged":
        # The layers are let go one by one, so that their weights are never held twice.
        span.stack = FusedBlocks(stock.decoder.rotary_emb, map(stock.held.pop, list(stock.held)))

    def install(rivals: Sequence[type[Kernel]]) -> None:
        for held in span.held:
            span.kernels.update(tune(held, checkpoint.fingerprint, BLOCK_WORKLOAD, rivals))

    quantized = QUANTIZED.get(settings.quant_type)
    if not quantized and tuned and not (traits.ill_conditioned and settings.dtype == torch.float32):
        install(KERNELS)
    span.capture()
    errors = ((_probe(span, hidden) - expected).norm(dim=2) / expected.norm(dim=2))[0]
    # The medians of the prefill and of the decoding: rounding may send one token to another expert.
    error = float(torch.stack([part.median() for part in errors.tensor_split([_PREFILL_TOKENS])]).max())
    # Quantising comes after the probe, which could not tell its loss from a fault. Each matrix has its own check.
    if quantized:
        install(quantized)
    return span, error


def _probe_states(span: Span) -> torch.Tensor:
    noise = torch.randn(1, _PROBE_TOKENS, span.config.hidden_size, generator=torch.Generator().manual_seed(0))
    return noise.to(span.settings.dtype)


def _probe(span: Span, hidden: torch.Tensor) -> torch.Tensor:
    """A prefill, then decode steps."""
    edges, memory = [0, *range(_PREFILL_TOKENS, _PROBE_TOKENS + 1)], dict[str, Any]()
    steps = [Segment(Inputs(hidden[:, a:b]), a, [[0]], memory=memory) for a, b in itertools.pairwise(edges)]
    return torch.cat([span.run([step], span.settings.blocks)[0] for step in steps], 1)
