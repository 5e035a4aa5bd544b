"""A `BlockSpec`, computed in torch with fewer calls than transformers makes.

On a small model, transformers' layers spend about as long in Python as in their matrices. Here a dense block is four
products instead of seven, and half as many other calls.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import nn

from tepals.core.blocks import Blocks
from tepals.model.attention.backend import AttentionBackend, Scoring
from tepals.model.attention.batch import AddPrompts, no_prompts
from tepals.model.families.block_spec import BlockSpec, Rope
from tepals.model.linear.deferred import DeferredLinear
from tepals.model.linear.kernels import frozen_linear
from tepals.model.lora.lora import LoraBatch

Function = Callable[[torch.Tensor], torch.Tensor]


class _RopeTables:
    """The cosines and sines of one pass, worked out once for each kind of RoPE."""

    def __init__(self, position_ids: torch.Tensor, dtype: torch.dtype) -> None:
        self._position_ids, self._dtype = position_ids, dtype
        self._tables: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def rotate(self, heads: torch.Tensor, rope: Rope) -> torch.Tensor:
        cos, sin = self._tables.get(rope.kind) or self._tables.setdefault(rope.kind, self._tabulate(rope))
        is_partial = (width := cos.shape[-1]) < heads.shape[-1]
        turning = heads[..., :width] if is_partial else heads
        rotated = torch.addcmul(turning * cos, turning.roll(width // 2, -1), sin)
        return torch.cat([rotated, heads[..., width:]], -1) if is_partial else rotated

    def _tabulate(self, rope: Rope) -> tuple[torch.Tensor, torch.Tensor]:
        # Calling the stock module, if its RoPE is dynamic, would make the host wait for the device to find the length.
        angles = (self._position_ids[:, None, None] * rope.frequencies).repeat(1, 1, 2)
        cos, sin = ((table * rope.gain).to(self._dtype) for table in (angles.cos(), angles.sin()))
        # RoPE pairs each half of a head with the other. With the sign in the table, swapping halves is enough.
        sin[..., : sin.shape[-1] // 2].neg_()
        return cos, sin


def _stacked(*parts: Any) -> nn.Module:
    """One product that gives the outputs of all `parts`, side by side."""
    bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
    if all(isinstance(part, DeferredLinear) for part in parts):
        shape = sum(part.out_features for part in parts), parts[0].in_features
        return DeferredLinear([reader for part in parts for reader in part.readers], shape, bias, parts[0].like)
    return frozen_linear(torch.cat([part.weight for part in parts]), bias)


class FusedBlock(nn.Module):
    """Its matrices are named as in `spec.products`. A router, experts and an activation are the stock layer's."""

    router: Any
    experts: Any

    def __init__(self, layer: Any, rotary: nn.Module) -> None:
        super().__init__()
        self.spec = spec = BlockSpec.of(layer, rotary)
        self.scoring = Scoring(spec.scale, spec.softcap, spec.sinks)
        self._widths: dict[str, list[int]] = {}
        for name, targets in spec.products.items():
            parts = [layer.get_submodule(target) for target in targets]
            self._widths[name] = [part.out_features for part in parts]
            self.add_module(name, _stacked(*parts) if len(parts) > 1 else parts[0])
        if "down" in spec.products:
            mlp = layer.get_submodule(spec.products["down"][0].removesuffix(".down_proj"))
            self._activation: Function = (getattr(mlp, "act_fn", None) or mlp.activation_fn).forward
        if spec.routing:
            self.router, self.experts = layer.get_submodule(spec.router), layer.get_submodule(spec.experts)

    def forward(
        self, hidden: torch.Tensor, rope: _RopeTables, attention: AttentionBackend, loras: LoraBatch | None
    ) -> torch.Tensor:
        attended = self._attend(self._norm("attention_in", hidden), rope, attention, loras)
        hidden = hidden.add(self._norm("attention_out", attended), alpha=self.spec.residual_scale)
        mixed = self._mlp(self._norm("mlp_in", hidden), loras)
        return hidden.add(self._norm("mlp_out", mixed), alpha=self.spec.residual_scale)

    def _attend(
        self, hidden: torch.Tensor, rope: _RopeTables, attention: AttentionBackend, loras: LoraBatch | None
    ) -> torch.Tensor:
        spec = self.spec
        qkv = self.product("qkv", hidden, loras).view(len(hidden), -1, spec.head_size)
        if "query" in spec.norms:
            queries, keys, values = qkv.split_with_sizes((spec.heads, spec.key_heads, spec.key_heads), 1)
            qkv = torch.cat([self._norm("query", queries), self._norm("key", keys), values], 1)
        if spec.clip:
            qkv = qkv.clamp(-spec.clip, spec.clip)
        both, values = qkv.split_with_sizes((spec.heads + spec.key_heads, spec.key_heads), 1)
        both = rope.rotate(both, spec.rope) if spec.rope else both
        queries, keys = both.split_with_sizes((spec.heads, spec.key_heads), 1)
        keys, values = attention.store(spec.number, keys, values)
        return self.product("out", attention.attend(queries, keys, values, self.scoring), loras)

    def _mlp(self, hidden: torch.Tensor, loras: LoraBatch | None) -> torch.Tensor:
        if not self.spec.routing:
            return self._dense(hidden, loras)
        first, weights, last = self.router(hidden)
        chosen = first if last.is_floating_point() else last  # granite's logits came last in transformers 5.17
        routed: torch.Tensor = self.experts(hidden, chosen, weights)
        return routed + self._dense(hidden, loras) if "down" in self.spec.products else routed

    def _dense(self, hidden: torch.Tensor, loras: LoraBatch | None) -> torch.Tensor:
        gate, up = self.product("gate_up", hidden, loras).chunk(2, 1)
        return self.product("down", self._activation(gate) * up, loras)

    def _norm(self, place: str, states: torch.Tensor) -> torch.Tensor:
        if (gain := self.spec.norms.get(place)) is None:
            return states
        if states.dtype == gain.dtype and states.shape[-1] == len(gain):
            return torch.rms_norm(states, gain.shape, gain, self.spec.epsilon)
        runs = states.reshape(-1, len(gain)).to(gain.dtype)
        return torch.rms_norm(runs, gain.shape, gain, self.spec.epsilon).view(states.shape).to(states.dtype)

    def product(self, name: str, states: torch.Tensor, loras: LoraBatch | None) -> torch.Tensor:
        product: torch.Tensor = getattr(self, name).forward(states)
        block, targets = self.spec.number, self.spec.products[name]
        if loras is None or loras.targets(block).isdisjoint(targets):
            return product
        parts = zip(targets, product.split_with_sizes(self._widths[name], 1), strict=True)
        return torch.cat([loras.add(block, target, states, part) for target, part in parts], 1)


class FusedBlocks(nn.Module):
    def __init__(self, rotary: nn.Module, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        blocks = (FusedBlock(layer, rotary) for layer in layers)
        self.held = nn.ModuleDict({str(block.spec.number): block for block in blocks})

    def block(self, number: int) -> FusedBlock:
        return cast(FusedBlock, self.held[str(number)])

    def forward(
        self,
        hidden: torch.Tensor,
        position_ids: torch.Tensor,
        blocks: Blocks,
        attention_of: Callable[[int], AttentionBackend],
        loras: LoraBatch | None = None,
        add_prompts: AddPrompts = no_prompts,
    ) -> torch.Tensor:
        rope = _RopeTables(position_ids, hidden.dtype)
        for nth, block in enumerate(blocks.indices):
            hidden = self.block(block).forward(add_prompts(hidden, nth), rope, attention_of(block), loras)
        return hidden
