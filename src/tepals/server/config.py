"""A server's settings."""

from dataclasses import dataclass

from tepals.core.blocks import Blocks


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    block_indices: Blocks | None = None  # None is the whole model
    dht_prefix: str = ""
    device: str = "auto"
    torch_dtype: str = "auto"
    kernels: str = "auto"
    throughput: float | None = None  # None measures it
    attn_cache_tokens: int = 16384
    prefill_tokens: int = 128  # in one pass, and so the most that a decode step waits behind
    update_period: float = 20.0
    stall_timeout: float = 120.0  # a pass that takes longer has hung

    @property
    def record_seconds(self) -> float:
        """A record outlives two lost announcements."""
        return 3 * self.update_period
