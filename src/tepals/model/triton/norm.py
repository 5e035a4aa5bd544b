"""All that lies between two halves of blocks, in one launch: the sum over experts, the residual, and the RMSNorms."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tepals.model.triton.launch import launch


class Update(NamedTuple):
    """What attention or an MLP adds to the hidden states: `scale * [norm](dense + sum(weights * routed))`."""

    dense: torch.Tensor | None = None  # [tokens, hidden size]
    routed: torch.Tensor | None = None  # [tokens * top k, hidden size]
    weights: torch.Tensor | None = None  # [tokens, top k]
    gains: torch.Tensor | None = None
    scale: float = 1.0


NO_UPDATE = Update()


def add_and_norm(
    hidden: torch.Tensor, update: Update, gains: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the updated states, and their RMSNorm by `gains`."""
    tokens, size = hidden.shape
    updated, normed, width = torch.empty_like(hidden), torch.empty_like(hidden), triton.next_power_of_2(size)
    top_k = 0 if update.weights is None else update.weights.shape[1]
    tensors = updated, normed, hidden.contiguous(), gains, *update
    launch(_add_and_norm, (tokens,), *tensors, epsilon, top_k, size, width, num_warps=max(1, min(16, width // 512)))
    return updated, normed


@triton.jit
def _normed(values: tl.tensor, gains: tl.tensor, epsilon: tl.tensor, at: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    factor = tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon)
    return values * factor * tl.load(gains + at, at < SIZE, 0.0).to(tl.float32)


@triton.jit
def _add_and_norm(
    updated: tl.tensor,
    normed: tl.tensor,
    hidden: tl.tensor,
    gains: tl.tensor,
    dense: tl.tensor,
    routed: tl.tensor,
    weights: tl.tensor,
    update_gains: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    update = tl.zeros((WIDTH,), tl.float32)
    if dense is not None:
        update += tl.load(dense + token * SIZE + at, at < SIZE, 0.0).to(tl.float32)
    for nth in tl.static_range(TOP_K):
        choice = token * TOP_K + nth
        update += tl.load(weights + choice) * tl.load(routed + choice * SIZE + at, at < SIZE, 0.0).to(tl.float32)
    if update_gains is not None:
        update = _normed(update, update_gains, epsilon, at, SIZE)
    states = tl.load(hidden + token * SIZE + at, at < SIZE, 0.0)
    # It is rounded before the norm, so that a span's last block and the next span's first agree with a longer span.
    states = (states.to(tl.float32) + scale * update).to(states.dtype)
    tl.store(updated + token * SIZE + at, states, at < SIZE)
    tl.store(normed + token * SIZE + at, _normed(states.to(tl.float32), gains, epsilon, at, SIZE), at < SIZE)
