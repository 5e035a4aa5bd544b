"""What a simulation assumes: the model, the volunteers' machines, and where they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

GIB = 1 << 30
HOUR = 3600.0
TICK_SECONDS = 60.0  # a record's life, so that a server that has gone is forgotten by the next tick

_USABLE_MEMORY = 0.7  # what is left for weights, beside the cache and the volunteer's own programs
_USABLE_BANDWIDTH = 0.7
_BLOCK_OVERHEAD_SECONDS = 1e-4


class Machine(NamedTuple):
    memory: int
    bandwidth: float  # bytes a second. Decoding reads every weight once a token, so this sets its speed


# Round figures for each class of machine, and not measurements.
MACHINES = {
    "cpu16": Machine(16 * GIB, 25e9),
    "gpu8": Machine(8 * GIB, 300e9),
    "gpu16": Machine(16 * GIB, 500e9),
    "gpu24": Machine(24 * GIB, 900e9),
    "gpu80": Machine(80 * GIB, 2000e9),
}
USUAL_MIX = {"cpu16": 0.2, "gpu8": 0.35, "gpu16": 0.25, "gpu24": 0.18, "gpu80": 0.02}


@dataclass(frozen=True, kw_only=True)
class World:
    model_blocks: int
    block_bytes: int
    servers: Mapping[str, int]  # volunteers, by their kind of machine. Each comes and goes
    regions: int = 3
    local_rtt: float = 0.02  # within a region
    remote_rtt: float = 0.12  # between regions
    uptime: float = 8 * HOUR  # on average; 0 is for ever
    downtime: float = 4 * HOUR
    download: float = 12.5e6  # bytes a second
    upload: float = 2.5e6
    hidden_size: int = 0  # 0 leaves uplinks out
    duration: float = 48 * HOUR
    seed: int = 0

    @property
    def ticks(self) -> int:
        return round(self.duration / TICK_SECONDS)

    def span_length(self, kind: str) -> int:
        return min(self.model_blocks, int(_USABLE_MEMORY * MACHINES[kind].memory // self.block_bytes))

    def throughput(self, kind: str) -> float:
        return 1 / (self.block_bytes / (_USABLE_BANDWIDTH * MACHINES[kind].bandwidth) + _BLOCK_OVERHEAD_SECONDS)

    @property
    def upload_seconds(self) -> float:
        """What one token's state takes to leave a machine, in 16 bits."""
        return 2 * self.hidden_size / self.upload

    def rtt(self, region: int, other: int) -> float:
        return self.local_rtt if region == other else self.remote_rtt
