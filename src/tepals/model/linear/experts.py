"""Experts as linear layers. transformers keeps a block's in two tensors of three dimensions, which no kernel takes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from tepals.model.linear.kernels import frozen_linear

_MATRICES = ("gate_up_proj", "down_proj")


class SplitExperts(nn.Module):
    """Has the forward of transformers' experts. It reads only those that are chosen, each once for all its tokens."""

    def __init__(self, stock: Any, activate: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Takes the weights out of `stock`, with no copy."""
        super().__init__()
        self.gate_up, self.down = (nn.ModuleList(_take_matrices(stock, name)) for name in _MATRICES)
        self._activate = activate

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`chosen` and `weights` are [tokens, top k]."""
        experts, order = chosen.flatten().sort(stable=True)
        used, counts = (each.tolist() for each in experts.cpu().unique_consecutive(return_counts=True))
        parts = zip(used, hidden[order // chosen.shape[1]].split(counts), strict=True)
        outputs = [self.down[expert](self._activate(self.gate_up[expert](rows))) for expert, rows in parts]
        by_token = torch.cat(outputs)[order.argsort()].view(*chosen.shape, -1)
        return (by_token * weights[..., None]).sum(1).to(hidden.dtype)


class Llama4Experts(SplitExperts):
    """Llama 4 gives every expert every token, scaled by its weight. So the tokens that did not choose it are zeros."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock, partial(_gated, stock.act_fn))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        (rows,) = hidden.any(1).nonzero(as_tuple=True)
        if not len(rows):
            return hidden
        chosen = (rows // (len(hidden) // len(self.down)))[:, None]
        return hidden.index_copy(0, rows, super().forward(hidden[rows], chosen, torch.ones_like(chosen)))


def _gated(activation: Callable[[torch.Tensor], torch.Tensor], both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, -1)
    return activation(gate) * up


def split_experts(module: nn.Module) -> None:
    """Splits all the experts inside `module` that are gated MLPs, kept in transformers' usual way."""
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if _is_splittable(child):
                stock: Any = child
                parent.add_module(
                    name, Llama4Experts(stock) if _is_llama4(stock) else SplitExperts(stock, stock._apply_gate)
                )


def expert_weights(module: nn.Module) -> int:
    return sum(expert_matrices(module))


def expert_matrices(module: nn.Module) -> list[int]:
    """The weights in each matrix that `split_experts` would make. It works on the meta device too."""
    return [stack.shape[1:].numel() for stack in expert_stacks(module) for _ in range(len(stack))]


def expert_stacks(module: nn.Module) -> list[torch.Tensor]:
    """The parameters that `split_experts` would split."""
    return [getattr(part, name) for part in module.modules() if _is_splittable(part) for name in _MATRICES]


def _is_llama4(part: nn.Module) -> bool:
    return type(part).__name__ == "Llama4TextExperts"


def _is_splittable(part: Any) -> bool:
    is_usual = getattr(part, "has_gate", False) and not getattr(part, "has_post_expert_norm", True)
    if not (is_usual or _is_llama4(part)):
        return False
    return {name.removesuffix("_bias") for name, _ in part.named_parameters()} == set(_MATRICES)


def _take_matrices(stock: Any, name: str) -> Iterator[nn.Linear]:
    weights, biases = stock._parameters.pop(name).detach(), stock._parameters.pop(f"{name}_bias", None)
    for expert, weight in enumerate(weights.mT if _is_llama4(stock) or stock.is_transposed else weights):
        yield frozen_linear(weight, None if biases is None else biases[expert])
