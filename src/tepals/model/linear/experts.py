"""Experts as linear layers. transformers keeps a block's in two tensors of three dimensions, which no kernel takes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import nn

from tepals.model.linear.kernels import frozen_linear

_MATRICES = ("gate_up_proj", "down_proj")


class Stacks(Protocol):
    """All of a block's experts, in kernels that run them at once."""

    def run(
        self, hidden: torch.Tensor, chosen: torch.Tensor, activate: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor: ...


class SplitExperts(nn.Module):
    """Has the forward of transformers' experts. It reads only those that are chosen, each once for all its tokens."""

    def __init__(self, stock: Any, activate: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Takes the weights out of `stock`, with no copy."""
        super().__init__()
        self.gate_up, self.down = (nn.ModuleList(_take_matrices(stock, name)) for name in _MATRICES)
        self.stacks: Stacks | None = None
        self.is_on_host = False
        self._activate = activate

    def use_stacks(self, stacks: Stacks) -> None:
        """They have no backward, so training still goes expert by expert."""
        self.stacks = stacks

    def stay_on_host(self) -> None:
        """From now on the experts do not move with their block, and its tokens come to them."""
        self.is_on_host = True

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return self if self.is_on_host else super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`chosen` and `weights` are [tokens, top k]."""
        if self.is_on_host:
            return self._mixed(hidden.cpu().float(), chosen.cpu(), weights.cpu()).to(hidden)
        return self._mixed(hidden, chosen, weights).to(hidden.dtype)

    def _mixed(self, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if self.stacks is not None and not (hidden.requires_grad and torch.is_grad_enabled()):
            by_choice = self.stacks.run(hidden, chosen, self._activate)
        else:
            experts, order = chosen.flatten().sort(stable=True)
            used, counts = (each.tolist() for each in experts.cpu().unique_consecutive(return_counts=True))
            parts = zip(used, hidden[order // chosen.shape[1]].split(counts), strict=True)
            outputs = [self.down[expert](self._activate(self.gate_up[expert](rows))) for expert, rows in parts]
            by_choice = torch.cat(outputs)[order.argsort()]
        return (by_choice.view(*chosen.shape, -1) * weights[..., None]).sum(1)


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
    is_usual = getattr(part, "has_gate", False) and not getattr(part, "has_post_expert_norm", False)
    if not (is_usual or _is_llama4(part)):
        return False
    return {name.removesuffix("_bias") for name, _ in part.named_parameters()} == set(_MATRICES)


def _take_matrices(stock: Any, name: str) -> Iterator[nn.Linear]:
    weights, biases = stock._parameters.pop(name).detach(), stock._parameters.pop(f"{name}_bias", None)
    for expert, weight in enumerate(weights.mT if _is_llama4(stock) or stock.is_transposed else weights):
        yield frozen_linear(weight, None if biases is None else biases[expert])
