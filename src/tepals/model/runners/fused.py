"""A faster step for Llama's layout: the one place where we compute a block ourselves.

On a small model, transformers' layers spend about as long in Python as in their matrices. Here a block is four
products instead of seven, and half as many other calls. `load_span` checks the result against the stock layers.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import nn

from tepals.core.blocks import Blocks
from tepals.model.attention.batch import PackedBatch
from tepals.model.attention.sdpa import Scoring
from tepals.model.lora.lora import LoraBatch

Function = Callable[[torch.Tensor], torch.Tensor]

_PRODUCTS = {  # and the stock matrices that each stands for
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


def _stacked(*parts: nn.Linear) -> nn.Linear:
    """One product that gives the outputs of all `parts`, side by side."""
    weight = torch.cat([part.weight for part in parts])
    stacked = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    stacked.weight = nn.Parameter(weight, requires_grad=False)
    if parts[0].bias is not None:
        stacked.bias = nn.Parameter(torch.cat([part.bias for part in parts]), requires_grad=False)
    return stacked


class FusedBlock(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention = layer.self_attn
        self.block, self.scoring, self.head_size = attention.layer_idx, Scoring(attention.scaling), attention.head_dim
        self.heads = [part.out_features // self.head_size for part in (attention.q_proj, attention.k_proj)]
        self.gains = [norm.weight.detach() for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
        self.epsilon: float = layer.input_layernorm.variance_epsilon
        self.activation: Function = layer.mlp.act_fn.forward
        self.is_silu = attention.config.hidden_act in ("silu", "swish")
        self._widths: dict[str, list[int]] = {}
        for name, targets in _PRODUCTS.items():
            parts = [layer.get_submodule(target) for target in targets]
            self._widths[name] = [part.out_features for part in parts]
            self.add_module(name, _stacked(*parts) if len(parts) > 1 else parts[0])

    @property
    def matrices(self) -> list[Any]:
        return [self._modules[name] for name in _PRODUCTS]

    def forward(self, hidden: torch.Tensor, batch: PackedBatch, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        query_heads, key_heads = self.heads

        qkv = self._product("qkv", self._norm(hidden, 0), batch.loras).view(len(hidden), -1, self.head_size)
        turning, values = qkv.split_with_sizes((query_heads + key_heads, key_heads), 1)
        turned = torch.addcmul(turning * cos, turning.roll(self.head_size // 2, -1), sin)
        queries, keys = turned.split_with_sizes(self.heads, 1)
        keys, values = batch.store(self.block, keys, values)
        hidden = hidden + self._product("out", batch.attend(queries, keys, values, self.scoring), batch.loras)

        gate, up = self._product("gate_up", self._norm(hidden, 1), batch.loras).chunk(2, 1)
        return hidden + self._product("down", self.activation(gate) * up, batch.loras)

    def _norm(self, hidden: torch.Tensor, nth: int) -> torch.Tensor:
        return torch.rms_norm(hidden, hidden.shape[-1:], self.gains[nth], self.epsilon)

    def _product(self, name: str, states: torch.Tensor, loras: LoraBatch | None) -> torch.Tensor:
        product: torch.Tensor = getattr(self, name).forward(states)
        if loras is None or loras.targets(self.block).isdisjoint(_PRODUCTS[name]):
            return product
        parts = zip(_PRODUCTS[name], product.split_with_sizes(self._widths[name], 1), strict=True)
        return torch.cat([loras.add(self.block, target, states, part) for target, part in parts], 1)


class FusedBlocks(nn.Module):
    def __init__(self, rotary: Any, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.rotary: Any = rotary
        self.held = nn.ModuleDict({str(block.block): block for block in map(FusedBlock, layers)})

    def block(self, number: int) -> FusedBlock:
        return cast(FusedBlock, self.held[str(number)])

    def forward(self, batch: PackedBatch, blocks: Blocks) -> torch.Tensor:
        hidden = batch.hidden
        # The module itself, if its RoPE is dynamic, would make the host wait to learn that no length is past the limit.
        angles = (batch.position_ids[0, :, None, None] * self.rotary.inv_freq.float()).repeat(1, 1, 2)
        cos, sin = ((table * self.rotary.attention_scaling).to(hidden.dtype) for table in (angles.cos(), angles.sin()))
        # Rotation pairs each half of a head with the other. With the sign in the table, swapping halves is enough.
        sin[..., : sin.shape[-1] // 2].neg_()
        for nth, block in enumerate(blocks.indices):
            hidden = self.block(block).forward(batch.prompted(hidden, nth), batch, cos, sin)
        return hidden
