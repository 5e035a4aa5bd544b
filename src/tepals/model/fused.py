"""A faster step for Llama's layout: the one place where we compute a block ourselves.

On a small model, transformers' layers spend about as long in Python as in their matrices. Here a block is four
products instead of seven, and half as many other calls. `load_span` checks the result against the stock layers.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tepals.core.blocks import Blocks
from tepals.model.attention import Scoring
from tepals.model.kernels import KernelLinear
from tepals.model.packing import PackedBatch
from tepals.model.stock import StockBlocks

Function = Callable[[torch.Tensor], torch.Tensor]


def _stacked(*parts: nn.Linear) -> nn.Linear:
    """One product that gives the outputs of all `parts`, side by side."""
    weight = torch.cat([part.weight for part in parts])
    stacked = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    stacked.weight = nn.Parameter(weight, requires_grad=False)
    if parts[0].bias is not None:
        stacked.bias = nn.Parameter(torch.cat([part.bias for part in parts]), requires_grad=False)
    return stacked


def _rms_norm(stock: Any) -> Function:
    gain, epsilon = stock.weight.detach(), stock.variance_epsilon
    if gain.device.type != "cpu" or gain.dtype != torch.float32:
        return lambda hidden: torch.rms_norm(hidden, gain.shape, gain, epsilon)
    # On a CPU `rms_norm` is seven operations. With n = len(x), x / √(mean(x²) + ε) = x √n / hypot(‖x‖, √(nε)) is four.
    scaled_gain, floor = gain * math.sqrt(len(gain)), torch.tensor(math.sqrt(len(gain) * epsilon))
    return lambda hidden: hidden.div(torch.linalg.vector_norm(hidden, 2, 1, True).hypot_(floor)).mul_(scaled_gain)


class _FusedBlock(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.block, self.scoring, self.head_size = attention.layer_idx, Scoring(attention.scaling), attention.head_dim
        self.heads = [part.out_features // self.head_size for part in (attention.q_proj, attention.k_proj)]
        self.norms = _rms_norm(layer.input_layernorm), _rms_norm(layer.post_attention_layernorm)
        self.qkv, self.out = _stacked(attention.q_proj, attention.k_proj, attention.v_proj), attention.o_proj
        self.gate_up, self.down = _stacked(mlp.gate_proj, mlp.up_proj), mlp.down_proj
        self.activation: Function = mlp.act_fn.forward

    def add_module(self, name: str, module: nn.Module | None) -> None:
        vars(self).pop("products", None)
        super().add_module(name, module)

    @cached_property
    def products(self) -> list[Function]:
        """Bound until `tune` replaces a layer. Going through a module costs as much as a small operation."""
        layers: list[nn.Module] = [self.qkv, self.out, self.gate_up, self.down]
        return [layer.kernel.__call__ if isinstance(layer, KernelLinear) else layer.forward for layer in layers]

    def forward(self, hidden: torch.Tensor, batch: PackedBatch, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        to_qkv, to_out, to_gate_up, to_down = self.products
        (attention_norm, mlp_norm), (query_heads, key_heads) = self.norms, self.heads

        qkv = to_qkv(attention_norm(hidden)).view(hidden.shape[0], -1, self.head_size)
        rotated = qkv[:, : query_heads + key_heads]
        swapped = rotated.roll(self.head_size // 2, -1)
        rotated.mul_(cos).addcmul_(swapped, sin)
        queries, keys, values = qkv.split_with_sizes((query_heads, key_heads, key_heads), 1)
        keys, values = batch.store(self.block, keys, values)
        hidden = to_out(batch.attend(queries, keys, values, self.scoring)).add_(hidden)

        gate, up = to_gate_up(mlp_norm(hidden)).chunk(2, 1)
        return to_down(self.activation(gate).mul_(up)).add_(hidden)


class FusedBlocks(nn.Module):
    def __init__(self, stock: StockBlocks) -> None:
        """Takes the layers out of `stock` one by one, so the weights are never held twice."""
        super().__init__()
        self.rotary = stock.decoder.rotary_emb
        self.held = nn.ModuleDict({name: _FusedBlock(stock.held.pop(name)) for name in list(stock.held)})

    def forward(self, batch: PackedBatch, blocks: Blocks) -> torch.Tensor:
        hidden = batch.hidden
        cos, sin = (table[0, :, None] for table in self.rotary(hidden, batch.position_ids))
        # Rotation pairs each half of a head with the other. With the sign in the table, swapping halves is enough.
        sin[..., : sin.shape[-1] // 2].neg_()
        for nth, block in enumerate(blocks.indices):
            hidden = self.held[str(block)].forward(batch.prompted(hidden, nth), batch, cos, sin)
        return hidden
