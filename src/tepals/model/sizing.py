"""How many blocks, and how much cache, there is room for. It needs only the config, so nothing is downloaded first."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch
from transformers import PreTrainedConfig

from tepals.core.errors import InvalidRequestError
from tepals.core.limits import CAPPED_LENT_BYTES, CAPPED_QUEUED_BYTES
from tepals.core.pages import sliding_tokens
from tepals.model.families.introspect import empty_layers
from tepals.model.families.traits import head_size, sliding_blocks
from tepals.model.linear.autotune import linear_places
from tepals.model.runners.select import select
from tepals.model.settings import Setup

USUAL_CACHE_TOKENS, LEAST_CACHE_TOKENS = 16384, 1024

_FRACTION_OF_FREE = 0.8  # the rest is left for whatever else the volunteer runs
_LOAD_BYTES = 64 << 20  # of weights that are loaded together
_RACE_BYTES = 256 << 20  # the kernel race's sample, in two layouts
_DAEMON_BYTES = 64 << 20
_LIVE_ACTIVATIONS = 8
_TRAINING_TOKENS = 1024  # the row that every server has room to train on, or the model's longest
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _cached_values(config: PreTrainedConfig) -> int:
    """The values that one token adds to one block's KV cache. A recurrent block is counted as if it attended."""
    text = config.get_text_config(decoder=True)
    if latent := getattr(text, "kv_lora_rank", None):
        return int(latent + text.qk_rope_head_dim)
    heads = getattr(text, "num_attention_heads", None) or 1
    return int(2 * (getattr(text, "num_key_value_heads", None) or heads) * head_size(config))


def widest_output(config: PreTrainedConfig) -> int:
    """The bytes of the largest activation that one token makes, in float32."""
    return 4 * int(max(max(parameter.shape, default=1) for parameter in empty_layers(config).parameters()))


@dataclass(frozen=True)
class TrainingSize:
    """What a backward pass takes, in bytes."""

    matrix: int  # the largest, unpacked
    token: int  # a token's activations in one block
    pair: int  # the scores of one token for another, in one block
    state: int  # a token's hidden state

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        layers, text = empty_layers(config), config.get_text_config(decoder=True)
        matrix = max((getattr(*place).weight.numel() for place in linear_places(layers)), default=0)
        heads, experts = (getattr(text, name, None) or 1 for name in ("num_attention_heads", "num_experts_per_tok"))
        activations = 4 * experts * widest_output(config) + 64 * text.hidden_size
        return cls(matrix=16 * matrix, token=activations, pair=12 * heads, state=4 * text.hidden_size)

    def graph(self, rows: int, length: int) -> int:
        """The activations that autograd keeps for one block."""
        return rows * length * (self.token + length * self.pair)

    def least(self, rows: int, length: int, blocks: int) -> int:
        """The least for a backward, with one block's graph at a time. Going back takes half as much again."""
        return self.matrix + 3 * self.graph(rows, length) // 2 + blocks * rows * length * self.state

    def graphs_in(self, room: int, rows: int, length: int, blocks: int) -> int:
        """How many blocks' graphs fit at once. 0 means that the pass does not."""
        return max(0, 1 + (room - self.least(rows, length, blocks)) // self.graph(rows, length))


def training_reserve(config: PreTrainedConfig) -> int:
    """The bytes that every server sets aside for training."""
    length = min(_TRAINING_TOKENS, config.max_position_embeddings)
    return TrainingSize.of(config).least(1, length, config.num_hidden_layers)


@dataclass(frozen=True, kw_only=True)
class BlockSize:
    """The memory that the model's largest block needs, in bytes."""

    weights: int  # as they are loaded
    stored: int  # and as they are kept
    cache_token: int
    working: int  # a full pass's activations
    training: int = 0  # a backward pass, which may be under way meanwhile
    load_copies: int = 2  # the file and a kernel's layout; quantising makes scaled copies too
    quantizable: float = 1.0  # the fraction of its weights that are plain matrices, as fused experts are not
    window: int = 0
    full_fraction: float = 1.0  # of the blocks, those that keep every token

    @classmethod
    def of(cls, setup: Setup, pass_tokens: int = 0) -> Self:
        """As the runner that would be chosen keeps it."""
        config, itemsize = setup.config, setup.settings.dtype.itemsize
        layer = max(empty_layers(config), key=lambda layer: sum(each.numel() for each in layer.parameters()))
        weights = sum(parameter.numel() for parameter in layer.parameters())
        matrices = sum(getattr(*place).weight.numel() for place in linear_places(layer))
        window, sliding = sliding_blocks(config)
        return cls(
            weights=weights * itemsize,
            stored=round(matrices * select(setup).quickest.weight_bytes(setup)) + (weights - matrices) * itemsize,
            cache_token=_cached_values(config) * itemsize,
            working=_LIVE_ACTIVATIONS * pass_tokens * widest_output(config),
            training=training_reserve(config),
            load_copies=2 if setup.settings.quant_type == "none" else 4,
            quantizable=matrices / weights,
            window=window,
            full_fraction=1 - len(sliding) / config.num_hidden_layers,
        )

    @property
    def loaded_together(self) -> int:
        return max(1, _LOAD_BYTES // self.weights)

    def peak(self, blocks: int, cache_tokens: int) -> int:
        """The most that a span takes. A server that moves loads with its cache in place, so the cache always counts."""
        cache = self.cache_token * cache_tokens
        loading = self.load_copies * min(blocks, self.loaded_together) * self.weights + _RACE_BYTES
        # A pass gathers one block's contexts, padded up to double. A step has an input, an output and a frame.
        serving = 3 * cache + self.working + self.training + 3 * CAPPED_QUEUED_BYTES + CAPPED_LENT_BYTES
        full = min(blocks, math.ceil(blocks * self.full_fraction) + (self.full_fraction > 0))  # wherever the span lies
        caches = full * cache + (blocks - full) * self.cache_token * sliding_tokens(cache_tokens, self.window)
        return blocks * self.stored + caches + max(loading, serving)


def room_on(device: torch.device, max_memory: int | None) -> int:
    """The bytes that a span may take. On a CPU, `max_memory` also has to hold this process and its daemon."""
    if device.type in ("cpu", "mps"):  # Apple's GPU shares the machine's memory
        own = psutil.Process().memory_info().rss + _DAEMON_BYTES
        free = min([psutil.virtual_memory().available, *(limit - own for limit in _group_limits())])
    else:
        try:
            own, free = 0, torch.accelerator.get_memory_info(device)[0]
        except (RuntimeError, ValueError):
            if max_memory is None:
                raise InvalidRequestError(f"{device} does not report its free memory. Give --max_memory") from None
            return max_memory
    return int(_FRACTION_OF_FREE * free) if max_memory is None else min(max_memory - own, free)


def _group_limits() -> Iterator[int]:
    """The memory limit of each cgroup that this process is in. It sees the host's memory, but is killed at these."""
    groups = [Path()]
    with suppress(OSError):
        groups += [Path(line.split(":", 2)[2].lstrip("/")) for line in _OWN_GROUPS.read_text().splitlines()]
    for group in {each for own in groups for each in [own, *own.parents]}:
        for file in (_GROUPS / group / "memory.max", _GROUPS / "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                yield int(file.read_text())


def fit(
    size: BlockSize,
    room: int,
    most_blocks: int,
    blocks: int | None,
    cache_tokens: int | None,
    most_tokens: int = USUAL_CACHE_TOKENS,
) -> tuple[int, int]:
    """Fills in whichever of `blocks` and `cache_tokens` is None, and returns both.

    Blocks give way before the cache does, unless a smaller cache lets the server hold all `most_blocks`, and so the
    whole model, which then works with no other server.
    """
    if not blocks and size.peak(most_blocks, cache_tokens or LEAST_CACHE_TOKENS) <= room:
        blocks = most_blocks
    counts = [blocks] if blocks else range(most_blocks, 0, -1)
    tokens = cache_tokens or most_tokens
    while not (count := next((count for count in counts if size.peak(count, tokens) <= room), 0)):
        if cache_tokens or tokens <= LEAST_CACHE_TOKENS:
            raise InvalidRequestError(
                f"{counts[-1]} block(s) with a cache of {tokens} tokens need {size.peak(counts[-1], tokens) >> 20} "
                f"MiB, but there is room for {max(0, room) >> 20}. Free some memory or raise --max_memory, "
                "or ask for fewer blocks, a smaller --attn_cache_tokens or a 16-bit dtype"
            )
        tokens //= 2
    return count, tokens
