"""A `BlockSpec`, computed by Triton kernels on a `FusedBlock`'s weights.

A dense block is ten launches: four products, attention and its merge, RoPE with the cache write, the activation, and
two that each add a residual and apply the next norm. Experts bring that to thirteen, and a shared one to sixteen.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.nn.functional import linear

from tepals.core.blocks import Blocks
from tepals.model.attention.batch import AddPrompts, no_prompts
from tepals.model.attention.triton import TritonAttention
from tepals.model.families.block_spec import Gating, Rope
from tepals.model.lora.lora import LoraBatch
from tepals.model.runners.fused_block import FusedBlock, FusedBlocks
from tepals.model.triton.activation import activate
from tepals.model.triton.experts import route
from tepals.model.triton.norm import NO_UPDATE, Update, add_and_norm
from tepals.model.triton.rope import HeadNorms, Rotation, rotate_and_store


@dataclass
class TritonPass:
    """One forward pass. Nothing in it waits for the device, unless the experts are elsewhere."""

    gating: Gating
    position_ids: torch.Tensor
    attention_of: Callable[[int], TritonAttention]
    loras: LoraBatch | None = None
    _rotations: dict[str, Rotation] = field(default_factory=dict, init=False)  # by the kind of RoPE

    def forward(
        self, stack: FusedBlocks, hidden: torch.Tensor, blocks: Blocks, add_prompts: AddPrompts = no_prompts
    ) -> torch.Tensor:
        """Each half of a block leaves its update pending, for the launch that also applies the next half's norm."""
        update = NO_UPDATE
        for nth, block in enumerate(map(stack.block, blocks.indices)):
            gains, epsilon = block.spec.norms, block.spec.epsilon
            hidden, normed = add_and_norm(hidden, update, gains["attention_in"], epsilon)
            if (prompted := add_prompts(hidden, nth)) is not hidden:
                hidden, normed = add_and_norm(prompted, NO_UPDATE, gains["attention_in"], epsilon)
            hidden, normed = add_and_norm(hidden, self._attend(block, normed), gains["mlp_in"], epsilon)
            update = self._mlp(block, normed)
        return add_and_norm(hidden, update, gains["attention_in"], epsilon)[0]

    def _attend(self, block: FusedBlock, normed: torch.Tensor) -> Update:
        spec, attention = block.spec, self.attention_of(block.spec.number)
        qkv = block.product("qkv", normed, self.loras)
        cache = attention.cache_of(spec.number, qkv.new_empty(0, spec.key_heads, spec.head_size))
        norms = HeadNorms(spec.norms["query"], spec.norms["key"], spec.epsilon) if "query" in spec.norms else None
        rotation = self._rotation(spec.rope) if spec.rope else None
        queries = rotate_and_store(qkv, cache, attention.tables, rotation, norms, spec.clip or None)
        output = block.product("out", attention.attend_to(cache, queries, block.scoring), self.loras)
        return Update(output, gains=spec.norms.get("attention_out"), scale=spec.residual_scale)

    def _mlp(self, block: FusedBlock, normed: torch.Tensor) -> Update:
        spec = block.spec
        update = Update(gains=spec.norms.get("mlp_out"), scale=spec.residual_scale)
        if "down" in spec.products:
            activated = activate(self.gating, block.product("gate_up", normed, self.loras))
            update = update._replace(dense=block.product("down", activated, self.loras))
        if spec.routing is None:
            return update
        logits = linear(normed, block.router.weight, getattr(block.router, "bias", None))
        correction = getattr(block.router, "e_score_correction_bias", None)
        chosen, weights = route(logits, spec.routing, correction, self.attention_of(spec.number).tables.slots)
        if (stacks := getattr(block.experts, "stacks", None)) is not None:
            return update._replace(routed=stacks.run(normed, chosen, partial(activate, self.gating)), weights=weights)
        routed = block.experts(normed, chosen.long(), weights.to(normed.dtype))
        return update._replace(dense=routed if update.dense is None else routed + update.dense)

    def _rotation(self, rope: Rope) -> Rotation:
        if rope.kind not in self._rotations:
            angles = self.position_ids[:, None] * rope.frequencies
            self._rotations[rope.kind] = Rotation(angles.cos(), angles.sin(), rope.gain)
        return self._rotations[rope.kind]
