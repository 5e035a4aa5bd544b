"""Fused layers: Llama's block, written by us with fewer calls than transformers makes.

On a small model, transformers' layers spend about as long in Python as in their matrices. Here a block is four
products instead of seven, and half as many other calls. `load_span` checks the result against the stock layers.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import nn

from tepals.core.blocks import Blocks
from tepals.model.attention.backend import AttentionBackend, Scoring
from tepals.model.attention.batch import AddPrompts, PackedBatch, no_prompts
from tepals.model.attention.native import NativeAttention
from tepals.model.attention.pool import PagePool
from tepals.model.checkpoint.prequantized import stays_quantized
from tepals.model.families.traits import head_size, short_rope_limit, traits_of
from tepals.model.lora.lora import LoraBatch
from tepals.model.runners.runner import PagedRunner, first_obstacle
from tepals.model.settings import Setup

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
        self.number: int = attention.layer_idx
        self.scoring = Scoring(attention.scaling)
        self.head_size: int = attention.head_dim
        self.query_heads: int = attention.q_proj.out_features // self.head_size
        self.key_heads: int = attention.k_proj.out_features // self.head_size
        self.gains = [norm.weight.detach() for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
        self.epsilon: float = layer.input_layernorm.variance_epsilon
        self.activation: Function = layer.mlp.act_fn.forward
        self._widths: dict[str, list[int]] = {}
        for name, targets in _PRODUCTS.items():
            parts = [layer.get_submodule(target) for target in targets]
            self._widths[name] = [part.out_features for part in parts]
            self.add_module(name, _stacked(*parts) if len(parts) > 1 else parts[0])

    @property
    def matrices(self) -> list[Any]:
        return [self._modules[name] for name in _PRODUCTS]

    def forward(
        self,
        hidden: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        attention: AttentionBackend,
        loras: LoraBatch | None,
    ) -> torch.Tensor:
        qkv = self._product("qkv", self._norm(hidden, 0), loras).view(len(hidden), -1, self.head_size)
        unrotated, values = qkv.split_with_sizes((self.query_heads + self.key_heads, self.key_heads), 1)
        rotated = torch.addcmul(unrotated * cos, unrotated.roll(self.head_size // 2, -1), sin)
        queries, keys = rotated.split_with_sizes((self.query_heads, self.key_heads), 1)
        keys, values = attention.store(self.number, keys, values)
        hidden = hidden + self._product("out", attention.attend(queries, keys, values, self.scoring), loras)

        gate, up = self._product("gate_up", self._norm(hidden, 1), loras).chunk(2, 1)
        return hidden + self._product("down", self.activation(gate) * up, loras)

    def _norm(self, hidden: torch.Tensor, nth: int) -> torch.Tensor:
        return torch.rms_norm(hidden, hidden.shape[-1:], self.gains[nth], self.epsilon)

    def _product(self, name: str, states: torch.Tensor, loras: LoraBatch | None) -> torch.Tensor:
        product: torch.Tensor = getattr(self, name).forward(states)
        if loras is None or loras.targets(self.number).isdisjoint(_PRODUCTS[name]):
            return product
        parts = zip(_PRODUCTS[name], product.split_with_sizes(self._widths[name], 1), strict=True)
        return torch.cat([loras.add(self.number, target, states, part) for target, part in parts], 1)


class FusedBlocks(nn.Module):
    def __init__(self, rotary: Any, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.rotary: Any = rotary
        self.held = nn.ModuleDict({str(block.number): block for block in map(FusedBlock, layers)})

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
        # Calling the stock module, if its RoPE is dynamic, would make the host wait for the device to find the length.
        angles = (position_ids[:, None, None] * self.rotary.inv_freq.float()).repeat(1, 1, 2)
        cos, sin = ((table * self.rotary.attention_scaling).to(hidden.dtype) for table in (angles.cos(), angles.sin()))
        # RoPE pairs each half of a head with the other. With the sign in the table, swapping halves is enough.
        sin[..., : sin.shape[-1] // 2].neg_()
        for nth, block in enumerate(blocks.indices):
            hidden = self.block(block).forward(add_prompts(hidden, nth), cos, sin, attention_of(block), loras)
        return hidden


class Fused(PagedRunner):
    name = "fused layers"
    _stack: FusedBlocks

    @classmethod
    def obstacle(cls, setup: Setup) -> str | None:
        config, settings = setup.text_config, setup.settings
        is_llama = traits_of(config).fusable and setup.family.cache == "paged"
        obstacles = {
            f"only blocks of Llama's layout are fused, and these are {config.model_type}'s": not is_llama,
            "longrope is not fused": short_rope_limit(config),
            "the checkpoint's matrices stay in bitsandbytes' layers": stays_quantized(setup.config),
            "each block is split over several devices": len(settings.devices) > 1,
            "tuning is off, by --kernels plain or after a failed probe": not settings.tuned,
        }
        return first_obstacle(obstacles)

    @classmethod
    def arrange(cls, stock: Any, setup: Setup) -> nn.Module:
        # The layers are let go one by one, so that their weights are never held twice.
        return FusedBlocks(stock.decoder.rotary_emb, map(stock.held.pop, list(stock.held)))

    def __init__(self, setup: Setup, stack: FusedBlocks, pools: Sequence[PagePool]) -> None:
        super().__init__(setup, stack, pools)
        if NativeAttention.can_take(pools[0], setup.settings.dtype, head_size(setup.config)):
            self._backend = NativeAttention

    def _forward(self, batches: Sequence[PackedBatch], blocks: Blocks) -> torch.Tensor:
        (batch,) = batches
        given = batch.hidden, batch.position_ids, blocks, batch.attention_of, batch.loras, batch.add_prompts
        return self._stack.forward(*given)
