"""The adapter that a call runs with: one that servers host, or one whose weights are the client's parameters."""

import math
from typing import Any

import torch
from torch import nn

from tepals.core.messages import LoraLayer
from tepals.model.lora.lora import Lora
from tepals.model.lora.peft_format import shapes_of


class OwnAdapter(nn.Module):
    """Its parameters have peft's names, from the block's number on."""

    def __init__(self, lora_config: Any, layers: tuple[LoraLayer, ...], weights: torch.Tensor | None = None) -> None:
        super().__init__()
        self.lora_config, self.layers, self.enabled = lora_config, layers, True
        shapes = shapes_of(layers)
        given = iter(() if weights is None else weights.split([math.prod(shape) for shape in shapes.values()]))
        for name, shape in shapes.items():
            holder: nn.Module = self
            for step in name.split(".")[:-1]:
                holder = holder._modules.setdefault(step, nn.Module()) or holder
            start = _fresh(name, shape, lora_config.init_lora_weights) if weights is None else next(given).view(shape)
            holder.weight = nn.Parameter(start.clone())

    def lora(self) -> Lora:
        """A copy of the weights as they are now, through which gradients flow back."""
        parameters = dict(self.named_parameters())
        weights = torch.cat([parameters[name].flatten() for name in shapes_of(self.layers)])
        return Lora(self.layers, weights.to("cpu", torch.float32))

    def __repr__(self) -> str:
        return f"OwnAdapter({len(self.layers)} matrices, {sum(layer.size for layer in self.layers):,} parameters)"


def _fresh(name: str, shape: tuple[int, int], how: bool | str) -> torch.Tensor:
    """As peft's `init_lora_weights` documents."""
    if how and ".lora_B." in name:
        return torch.zeros(shape)
    return torch.randn(shape) / shape[0] if how == "gaussian" else (2 * torch.rand(shape) - 1) / math.sqrt(shape[1])


def lora_of(own: OwnAdapter | None) -> Lora | None:
    return own.lora() if own is not None and own.enabled else None
