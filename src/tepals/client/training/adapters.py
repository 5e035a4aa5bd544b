"""A LoRA adapter whose weights are the client's own parameters, which it trains and lends to servers."""

import math
from typing import Any

import torch
from torch import nn

from tepals.core.messages import LoraLayer
from tepals.model.lora.lora import Lora
from tepals.model.lora.peft_format import shapes_of


class OwnAdapter(nn.Module):
    """Holds the adapter's A and B matrices as parameters, under peft's names from the block number on."""

    def __init__(self, lora_config: Any, layers: tuple[LoraLayer, ...], weights: torch.Tensor | None = None) -> None:
        super().__init__()
        self.lora_config = lora_config
        self.layers = layers
        self.enabled = True
        shapes = shapes_of(layers)
        given = iter(() if weights is None else weights.split([math.prod(shape) for shape in shapes.values()]))
        for name, shape in shapes.items():
            holder: nn.Module = self
            for step in name.split(".")[:-1]:
                holder = holder._modules.setdefault(step, nn.Module()) or holder
            start = _initial(name, shape, lora_config.init_lora_weights) if weights is None else next(given).view(shape)
            holder.weight = nn.Parameter(start.clone())

    def lora(self) -> Lora:
        """A flat copy of the current weights, to send to servers. Gradients flow back through it to the parameters."""
        parameters = dict(self.named_parameters())
        weights = torch.cat([parameters[name].flatten() for name in shapes_of(self.layers)])
        return Lora(self.layers, weights.to("cpu", torch.float32))

    def __repr__(self) -> str:
        return f"OwnAdapter({len(self.layers)} matrices, {sum(layer.size for layer in self.layers):,} parameters)"


def _initial(name: str, shape: tuple[int, int], how: bool | str) -> torch.Tensor:
    """The starting value of an A or B matrix, as peft documents it for `init_lora_weights=how`."""
    if how and ".lora_B." in name:
        return torch.zeros(shape)
    return torch.randn(shape) / shape[0] if how == "gaussian" else (2 * torch.rand(shape) - 1) / math.sqrt(shape[1])


def lora_of(own: OwnAdapter | None) -> Lora | None:
    return own.lora() if own is not None and own.enabled else None
