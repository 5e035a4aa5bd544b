"""A server's state at one moment, for its volunteer to see."""

from dataclasses import dataclass

from tepals.core.blocks import Blocks


@dataclass(frozen=True, kw_only=True)
class Status:
    model_name: str
    model_blocks: int
    blocks: Blocks
    activity: str
    sessions: int
    used_tokens: int
    cache_tokens: int
    tokens_served: int
    memory_bytes: int  # the process's, on the host
