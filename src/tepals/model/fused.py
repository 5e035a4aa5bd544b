"""A faster step for Llama's layout: the one place where we compute a block ourselves.

On a small model, transformers' layers spend about as long in Python as in their matrices. Here a block is four
products instead of seven, and half as many other calls. `load_span` checks the result against the stock layers.
"""

from typing import Any

import torch
from torch import nn

from tepals.core.blocks import Blocks
from tepals.model.packing import PackedBatch
from tepals.model.stock import StockBlocks


def _stacked(*parts: nn.Linear) -> nn.Linear:
    """One product that gives the outputs of all `parts`, side by side."""
    weight = torch.cat([part.weight for part in parts])
    stacked = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    stacked.weight = nn.Parameter(weight, requires_grad=False)
    if parts[0].bias is not None:
        stacked.bias = nn.Parameter(torch.cat([part.bias for part in parts]), requires_grad=False)
    return stacked


class _FusedBlock(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.block, self.scale, self.head_size = attention.layer_idx, attention.scaling, attention.head_dim
        self.heads = [part.out_features // self.head_size for part in (attention.q_proj, attention.k_proj)]
        self.epsilon = layer.input_layernorm.variance_epsilon
        self.attention_gain, self.mlp_gain = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.qkv, self.out = _stacked(attention.q_proj, attention.k_proj, attention.v_proj), attention.o_proj
        self.gate_up, self.down = _stacked(mlp.gate_proj, mlp.up_proj), mlp.down_proj
        self.activation = mlp.act_fn.forward

    def forward(self, hidden: torch.Tensor, batch: PackedBatch, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        # Calling `forward` directly skips torch's hook machinery, which costs as much as a small operation.
        (tokens, size), (query_heads, key_heads) = hidden.shape, self.heads
        qkv = self.qkv.forward(torch.rms_norm(hidden, (size,), self.attention_gain, self.epsilon))
        qkv = qkv.view(tokens, -1, self.head_size)
        rotated = qkv[:, : query_heads + key_heads]
        swapped = rotated.roll(self.head_size // 2, -1)
        rotated.mul_(cos).addcmul_(swapped, sin)
        queries, keys, values = qkv.split_with_sizes((query_heads, key_heads, key_heads), 1)
        keys, values = batch.store(self.block, keys, values)
        hidden = self.out.forward(batch.attend(queries, keys, values, self.scale)).add_(hidden)

        gate, up = self.gate_up.forward(torch.rms_norm(hidden, (size,), self.mlp_gain, self.epsilon)).chunk(2, 1)
        result: torch.Tensor = self.down.forward(self.activation(gate).mul_(up)).add_(hidden)
        return result


class FusedBlocks(nn.Module):
    def __init__(self, stock: StockBlocks, span: Blocks) -> None:
        """Takes the layers out of `stock` one by one, so the weights are never held twice."""
        super().__init__()
        self.rotary = stock.decoder.rotary_emb
        self.first = span.start
        self.blocks = nn.ModuleList(_FusedBlock(stock.layers.pop(span.start)) for _ in span.indices)

    def forward(self, batch: PackedBatch, blocks: Blocks) -> torch.Tensor:
        hidden = batch.hidden
        cos, sin = (table[0, :, None] for table in self.rotary(hidden, batch.position_ids))
        # Rotation pairs each half of a head with the other. With the sign in the table, swapping halves is enough.
        sin[..., : sin.shape[-1] // 2].neg_()
        for nth, block in enumerate(list(self.blocks)[blocks.start - self.first : blocks.end - self.first]):
            hidden = block.forward(batch.prompted(hidden, nth), batch, cos, sin)
        return hidden
