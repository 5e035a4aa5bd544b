"""What differs between model families, as data."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from tepals.core.errors import CheckpointError
from tepals.core.text import one_line


@dataclass(frozen=True)
class Family:
    """Names of the decoder's parts in transformers."""

    layers: str = "layers"
    final_norm: str = "norm"
    fusable: bool = False  # its blocks have the layout that fused.py computes
    ill_conditioned: bool = False  # summing in another order moves float32 logits by more than 1e-3


FAMILIES = {
    "llama": Family(fusable=True),
    "gpt2": Family(layers="h", final_norm="ln_f", ill_conditioned=True),
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"Models of type {one_line(repr(model_type), 60)} are not supported. These are: {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]


def check_servable(config: PreTrainedConfig) -> None:
    """Refuses, by name, the variants of a family that a swarm would compute differently from transformers."""
    rope = getattr(config, "rope_parameters", None) or {}
    obstacles = {
        "pre-quantised weights": getattr(config, "quantization_config", None) is not None,
        "cross-attention": getattr(config, "add_cross_attention", False),
        "bidirectional attention": not getattr(config, "is_causal", True),
        # Its frequencies depend on the longest position in a pass, so sessions would disturb each other.
        "longrope positions": rope.get("rope_type") == "longrope",
    }
    for obstacle, present in obstacles.items():
        if present:
            raise CheckpointError(f"{config.name_or_path} has {obstacle}, which Tepals does not support")
