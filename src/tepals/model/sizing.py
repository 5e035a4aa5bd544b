"""How many blocks a device has room for, worked out from the config before anything is downloaded."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import MODEL_MAPPING, PreTrainedConfig

from tepals.core.errors import InvalidRequestError
from tepals.model.families import family_of

_SHARE_OF_FREE = 0.8  # the rest is for a pass's activations, and for whatever else the volunteer runs
_SPARE_BLOCKS = 2  # a block is held twice while it moves to its kernel's layout, and the race holds a sample
_CONTAINER = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int:
    if device.type not in ("cpu", "mps"):  # Apple's GPU shares the machine's memory
        try:
            return torch.accelerator.get_memory_info(device)[0]
        except (RuntimeError, ValueError):
            raise InvalidRequestError(f"{device} does not report its free memory. Give --num_blocks") from None
    free = int(psutil.virtual_memory().available)
    # A container is shown the host's memory, but is killed at its own limit.
    with suppress(OSError, ValueError):
        free = min(free, int((_CONTAINER / "memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def block_bytes(config: PreTrainedConfig, dtype: torch.dtype, cache_tokens: int) -> tuple[int, int]:
    """The weights of the largest block, and its cache when that is full."""
    stock: Any = MODEL_MAPPING[type(config)]
    with torch.device("meta"):
        layers = getattr(stock(config), family_of(config.model_type).layers)
    weights = max(sum(parameter.numel() for parameter in layer.parameters()) for layer in layers)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return weights * dtype.itemsize, 2 * heads * head_size * cache_tokens * dtype.itemsize


def blocks_that_fit(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype, cache_tokens: int) -> int:
    weights, cache = block_bytes(config, dtype, cache_tokens)
    free = free_bytes(device)
    count = int(_SHARE_OF_FREE * free - _SPARE_BLOCKS * weights) // (weights + cache)
    if count < 1:
        raise InvalidRequestError(
            f"{device} has {free >> 20} MiB free, too little for a block of {weights >> 20} MiB and its cache "
            f"of {cache >> 20} MiB, with room to load. Free some, lower --attn_cache_tokens, or use a 16-bit dtype"
        )
    return min(count, int(config.num_hidden_layers))
