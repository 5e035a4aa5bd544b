"""The interface between a block and attention: page tables and lengths go in, and the block never sees the KV cache.

A backend is made once for a forward pass, so it can work out slots and masks once, and then serves each block in turn.
The tokens of all rows lie end to end, so every tensor here begins with a dimension of tokens.

| Backend | In | Reads the cache |
|---|---|---|
| `SdpaAttention` | sdpa.py | From a gathered copy. It runs anywhere, with every feature |
| `UncachedAttention` | sdpa.py | Never: it is for whole sequences, with gradients |
| `NativeAttention` | native.py | In place, in C. `NarrowAttention` keeps it in bfloat16 |
| `TritonAttention` | triton.py | In place, on a GPU. `FixedAttention` is for its graphs |
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tepals.core.limits import PAGE_TOKENS
from tepals.model.attention.pool import PagePool


class Row(NamedTuple):
    """One sequence in a pass."""

    pages: Sequence[int]  # its page table, which has room for the new tokens
    position: int  # the tokens that it has in the cache
    length: int  # the new tokens
    padded: bool  # whether any of its tokens, old or new, may be padding

    @property
    def end(self) -> int:
        return self.position + self.length

    @property
    def new_slots(self) -> list[int]:
        """Where in the pool the new tokens' keys and values go."""
        return [self.pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(self.position, self.end)]


class Scoring(NamedTuple):
    """How a block turns the products of queries and keys into attention weights."""

    scale: float | None
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # attention sinks: for each head, a score that takes weight and gives no value


class AttentionBackend(ABC):
    """Causal attention, with GQA, for the rows of one pass over one pool."""

    @abstractmethod
    def __init__(self, rows: Sequence[Row], attended: torch.Tensor | None, pool: PagePool, dtype: torch.dtype) -> None:
        """`attended` is on the CPU, and False for each new token that is padding. None means that there is none."""

    @abstractmethod
    def store(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Writes the new tokens' keys and values, each [tokens, key heads, head size], to the cache.

        Returns the keys and values to give `attend`. This is a step of its own because some of transformers' layers
        cache a latent, and expand it in between.
        """

    @abstractmethod
    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        """Takes queries of [tokens, heads, head size], and returns [tokens, heads * head size]."""
