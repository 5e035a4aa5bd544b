"""A gated MLP's activation, in one launch."""

import torch
import triton
import triton.language as tl

from tepals.model.families.block_spec import Gating
from tepals.model.triton.launch import launch

_TILE = 1024


def activate(gating: Gating, both: torch.Tensor) -> torch.Tensor:
    """From [rows, 2 * width] to [rows, width]."""
    rows, width = len(both), both.shape[1] // 2
    result = both.new_empty(rows, width)
    launch(_activate, (rows, triton.cdiv(width, _TILE)), result, both.contiguous(), width, *gating, _TILE)
    return result


@triton.jit
def _activate(
    result: tl.tensor,
    both: tl.tensor,
    width: tl.tensor,
    slope: tl.tensor,
    cubic: tl.tensor,
    LIMIT: tl.constexpr,
    up_offset: tl.tensor,
    INTERLEAVED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    start, at = tl.program_id(0).to(tl.int64) * width, tl.program_id(1) * TILE + tl.arange(0, TILE)
    gates = both + 2 * start + (2 * at if INTERLEAVED else at)
    gate = tl.load(gates, at < width, 0.0).to(tl.float32)
    up = tl.load(gates + (1 if INTERLEAVED else width), at < width, 0.0).to(tl.float32)
    if float("inf") > LIMIT:
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    sigmoid = 1 / (1 + tl.exp(-gate * (slope + cubic * gate * gate)))
    tl.store(result + start + at, gate * sigmoid * (up + up_offset), at < width)
