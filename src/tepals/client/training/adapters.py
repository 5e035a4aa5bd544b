"""The adapter that a call runs with: one that servers host, or one whose weights are the client's parameters."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tepals.core.blocks import Blocks
from tepals.core.limits import IDLE_ADAPTERS_PER_PEER
from tepals.core.messages import Lend, LoraLayer
from tepals.model.lora.lora import Lora
from tepals.model.lora.peft_format import shapes_of
from tepals.model.states.codec import encode
from tepals.net.dialer import ServerLink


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


@dataclass(frozen=True, eq=False)
class Chosen:
    """It does not change, so a session that is rebuilt computes what it did before."""

    name: str = ""  # of a hosted adapter
    digest: str = ""
    lora: Lora | None = None  # or the client's own
    _parts: dict[Blocks, Lora | None] = field(default_factory=dict, init=False)

    def is_same(self, other: "Chosen") -> bool:
        if self.lora is None or other.lora is None:
            return self.digest == other.digest and self.lora is other.lora
        return self.lora.layers == other.lora.layers and torch.equal(self.lora.weights, other.lora.weights)

    def offer(self, link: ServerLink, key: bytes, blocks: Blocks) -> str:
        """Its digest at this server. It is sent ahead of the request `key`, unless the server should still have it."""
        if self.lora is not None and blocks not in self._parts:
            self._parts[blocks] = self.lora.within(blocks)
        if (part := self._parts.get(blocks)) is None:
            return self.digest
        part.check_fits_a_frame()
        if part.digest not in link.lent:
            link.send(Lend(key, part.layers), {"weights": encode(part.weights)})
            link.lent[:] = [*link.lent, part.digest][-IDLE_ADAPTERS_PER_PEER:]
        return part.digest


def lora_of(own: OwnAdapter | None) -> Lora | None:
    return own.lora() if own is not None and own.enabled else None
