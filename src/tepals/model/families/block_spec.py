"""What a decoder block computes, as data. The fused layers and the native step both run from it.

Every block here has one form, whose parts in brackets are optional:

    hidden += residual scale * [norm](out(attention([RoPE]([clip]([norm](qkv(norm(hidden))))))))
    hidden += residual scale * [norm]([dense MLP](norm(hidden)) + [routed experts](norm(hidden)))

So a family is a row in `_LAYOUTS`, which says where transformers keeps those parts. The sizes and weights are read from
the stock layer. A row is not trusted: `loading.py` compares a tiny model of the family with transformers first.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from transformers import PreTrainedConfig

from tepals.model.families.traits import sliding_blocks

NORMS = ("attention_in", "query", "key", "attention_out", "mlp_in", "mlp_out")  # where a block may have an RMSNorm


class Gating(NamedTuple):
    """gate * sigmoid(slope * gate + cubic * gate³) * (up + up_offset), with gate and up first clamped to `limit`."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0
    interleaved: bool = False  # whether gate and up alternate in the product's output, instead of filling a half each


class Routing(NamedTuple):
    """How a router's logits choose a token's experts, and weigh them."""

    top_k: int
    sigmoid: bool  # the scores are sigmoids, which compete with a correction added. Otherwise they are a softmax
    normalized: bool  # the chosen weights are divided by their sum
    groups: int
    top_groups: int  # only the experts of this many groups may be chosen
    scale: float


class Rope(NamedTuple):
    kind: str  # blocks of one kind share their tables
    frequencies: torch.Tensor  # one for each pair that is rotated. The rest of a head is left as it is
    gain: float


@dataclass(frozen=True)
class _Layout:
    """Where a family's layer differs from Llama's."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    mlp: str = "mlp"
    router: str = "gate"
    norms: Mapping[str, str] = field(default_factory=dict)
    gain_offset: float = 0.0  # added to each norm's weights
    sigmoid_routing: bool = False


_PRE_NORMS = {"attention_in": "input_layernorm", "mlp_in": "post_attention_layernorm"}
_QK_NORMS = {"query": "self_attn.q_norm", "key": "self_attn.k_norm"}
_SANDWICH_NORMS = {
    "attention_out": "post_attention_layernorm",
    "mlp_in": "pre_feedforward_layernorm",
    "mlp_out": "post_feedforward_layernorm",
}
_LAYOUTS = {
    **dict.fromkeys(["llama", "mistral", "mixtral", "qwen2", "granite", "smollm3"], _Layout()),
    **dict.fromkeys(["qwen3", "qwen3_moe", "olmoe"], _Layout(norms=_QK_NORMS)),
    "gemma2": _Layout(norms=_SANDWICH_NORMS, gain_offset=1),
    "gemma3_text": _Layout(norms=_SANDWICH_NORMS | _QK_NORMS, gain_offset=1),
    "phi3": _Layout(qkv=("qkv_proj",), gate_up=("gate_up_proj",)),
    "granitemoe": _Layout(mlp="block_sparse_moe", router="router"),
    "glm4_moe": _Layout(norms=_QK_NORMS, sigmoid_routing=True),
    "gpt_oss": _Layout(router="router"),
}
_TANH_GELU = Gating(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
_GATINGS = {"silu": Gating(), "swish": Gating(), "gelu_pytorch_tanh": _TANH_GELU, "gelu_new": _TANH_GELU}


def has_block_spec(config: PreTrainedConfig) -> bool:
    return config.model_type in _LAYOUTS


def activation_name(config: PreTrainedConfig) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def gating_of(config: PreTrainedConfig) -> Gating | None:
    """None if the model's activation has another form."""
    if config.model_type == "gpt_oss":
        # Before transformers read these two from the config, it had the published model's written in.
        slope, limit = (config.swiglu_alpha, config.swiglu_limit) if hasattr(config, "swiglu_alpha") else (1.702, 7.0)
        return Gating(slope=slope, limit=limit, up_offset=1.0, interleaved=True)
    return _GATINGS.get(activation_name(config))


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    number: int
    products: Mapping[str, tuple[str, ...]]  # for each of its matrices, the paths of the stock ones that it stacks
    norms: Mapping[str, torch.Tensor]  # the gains, by place in NORMS. Each normalises runs as long as itself
    epsilon: float
    residual_scale: float
    heads: int
    key_heads: int
    head_size: int
    clip: float | None  # of queries, keys and values
    rope: Rope | None
    window: int  # how many tokens back it attends. 0 is all
    scale: float
    softcap: float | None
    sinks: torch.Tensor | None
    routing: Routing | None
    router: str  # the paths of its router and its experts, if it has `routing`
    experts: str

    @classmethod
    def of(cls, layer: Any, rotary: Any) -> Self:
        """Describes one of transformers' layers. `rotary` is its decoder's RoPE module."""
        attention, config = layer.self_attn, layer.self_attn.config
        layout, parts = _LAYOUTS[config.model_type], dict(layer.named_modules())
        norms = {place: parts[path] for place, path in {**_PRE_NORMS, **layout.norms}.items() if path in parts}
        router = f"{layout.mlp}.{layout.router}"
        window, sliding = sliding_blocks(config)
        return cls(
            number=attention.layer_idx,
            products=_products(layout, parts),
            norms={place: _gain(norm.weight.detach(), layout.gain_offset) for place, norm in norms.items()},
            epsilon=config.rms_norm_eps,
            residual_scale=getattr(layer, "residual_multiplier", 1.0),
            heads=config.num_attention_heads,
            key_heads=config.num_key_value_heads,
            head_size=attention.head_dim,
            clip=getattr(config, "clip_qkv", None),
            rope=_rope(attention, rotary),
            window=window if attention.layer_idx in sliding else 0,
            scale=attention.scaling,
            # Gemma 3 has the setting too, but its layers leave it unused.
            softcap=attention.attn_logit_softcapping if config.model_type == "gemma2" else None,
            sinks=getattr(attention, "sinks", None),
            routing=_routing(parts[router], layout) if router in parts else None,
            router=router,
            experts=f"{layout.mlp}.experts",
        )


def _products(layout: _Layout, parts: Mapping[str, object]) -> dict[str, tuple[str, ...]]:
    """A shared expert is a dense MLP beside the routed ones."""
    products = {"qkv": tuple(f"self_attn.{name}" for name in layout.qkv), "out": ("self_attn.o_proj",)}
    for mlp in (layout.mlp, f"{layout.mlp}.shared_experts"):
        if (down := f"{mlp}.down_proj") in parts:
            products |= {"gate_up": tuple(f"{mlp}.{name}" for name in layout.gate_up), "down": (down,)}
    return products


def _gain(weight: torch.Tensor, offset: float) -> torch.Tensor:
    return weight.float() + offset if offset else weight  # in 16 bits the sum would lose a small weight's digits


def _rope(attention: Any, rotary: Any) -> Rope | None:
    if not getattr(attention, "use_rope", True):
        return None
    kind = "" if hasattr(rotary, "inv_freq") else f"{attention.layer_type}_"
    return Rope(kind, getattr(rotary, f"{kind}inv_freq").float(), float(getattr(rotary, f"{kind}attention_scaling")))


def _routing(router: Any, layout: _Layout) -> Routing:
    return Routing(
        top_k=router.top_k,
        sigmoid=layout.sigmoid_routing,
        normalized=getattr(router, "norm_topk_prob", True),
        groups=getattr(router, "num_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        scale=getattr(router, "routed_scaling_factor", 1.0),
    )
