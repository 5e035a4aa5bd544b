"""A tiny model of each family that has a block of our own, with every feature that the block can have."""

import torch
from transformers import CONFIG_MAPPING

from tepals.model.families import tiny

GEMMA_LAYERS = ["sliding_attention", "sliding_attention", "full_attention"] * 2
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FEATURES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "mixtral": {},
    "qwen2": {"rope_parameters": YARN, "use_sliding_window": True, "max_window_layers": 4},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": [3], "norm_topk_prob": True},
    "gemma2": {},
    "gemma3_text": {"layer_types": GEMMA_LAYERS, "attn_logit_softcapping": 1.0},
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 9},
    "granite": {"residual_multiplier": 0.4, "attention_multiplier": 0.1},
    "granitemoe": {"residual_multiplier": 0.4},
    "olmoe": {"clip_qkv": 0.8},
    "glm4_moe": {"first_k_dense_replace": 3, "n_group": 2, "routed_scaling_factor": 2.5, "use_qk_norm": True},
    "smollm3": {},
    "gpt_oss": {"swiglu_limit": 1.0},
}


def tiny_model(family, folder, **changes):
    """Its MLPs' width fills no vector, panel or group."""
    config = tiny.shrink(CONFIG_MAPPING[family](num_hidden_layers=6, **FEATURES.get(family, {})))
    config.intermediate_size = config.moe_intermediate_size = 44
    config.update(changes)
    model = tiny.random_model(config)
    for name, buffer in model.named_buffers():
        if "correction" in name:
            buffer[:4] = torch.tensor([0.25, 0.0, 0.0, 0.125])
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    return model
