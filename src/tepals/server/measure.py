"""Measures a span through the code that serves it, cache included."""

import statistics
import time

import torch

from tepals.core.limits import PAGE_TOKENS
from tepals.model.inputs import Inputs
from tepals.model.packing import Segment
from tepals.model.span import Span


def decode_throughput(span: Span) -> float:
    """Tokens a second through one block. It writes to the first page, so it must run before any session opens."""
    blocks, seconds = span.settings.blocks, []
    states = torch.randn(PAGE_TOKENS, 1, 1, span.config.hidden_size, generator=torch.Generator().manual_seed(0))
    for position, hidden in enumerate(states):
        began = time.perf_counter()
        span.run([Segment(Inputs(hidden), position, [[0]])], blocks)
        seconds.append(time.perf_counter() - began)
    return len(blocks) / statistics.median(seconds)
