"""A gateway's settings and limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field

KEYS_VARIABLE = "TEPALS_API_KEYS"
TOOL_FORMATS = ("hermes", "llama3", "mistral", "mistral-args")

MAX_BODY_BYTES = 4 << 20
MAX_NESTING = 64
BODY_SECONDS = 60.0
MAX_CHOICES = 128  # prompts times `n`
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 128


@dataclass(frozen=True, kw_only=True)
class GatewayConfig:
    served_model_name: str | None = None
    tool_format: str | None = None  # None follows the chat template
    api_key: Sequence[str] = field(default=(), repr=False)
    cors_origins: Sequence[str] = ()
    max_concurrency: int = 32
    max_queue: int = 64
