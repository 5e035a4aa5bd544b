"""Whether Triton can run on a device. This module works without it."""

import importlib
from functools import cache

import torch

from tepals.core.extras import hidden
from tepals.core.sanitize import one_line

MAX_HEAD_SIZE = 256


class KernelError(RuntimeError):
    """A kernel cannot be compiled for this card, or cannot take this model."""


def spare_a_cpu_the_import() -> None:
    """transformers imports torch's compiler, which imports Triton if it can. Without a GPU that wastes 65 MiB."""
    if not torch.cuda.is_available():
        with hidden("triton"):
            importlib.import_module("torch._dynamo")


@cache
def why_unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type not in ("cuda", "cpu"):
        return f"Triton needs an NVIDIA or AMD GPU, and the device is {device}"
    try:
        is_interpreted = importlib.import_module("triton").knobs.runtime.interpret
    except (ImportError, AttributeError) as error:
        return f"Triton 3.6 or later is not installed, though torch's GPU builds bring it ({one_line(str(error), 80)})"
    if device.type == "cpu":
        if not is_interpreted:
            return "on a CPU, Triton runs only in its interpreter (TRITON_INTERPRET=1)"
        return "Triton's interpreter is wrong in bfloat16 (see --torch_dtype)" if dtype == torch.bfloat16 else None
    if is_interpreted:
        return "TRITON_INTERPRET is set, which is only for tests on a CPU"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    if predates_ampere(device):
        return f"Triton uses no tensor cores on a {torch.cuda.get_device_name(device)}"
    return None


def predates_ampere(device: torch.device) -> bool:
    """Whether it is an NVIDIA card with no arithmetic in bfloat16, such as a T4."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None and torch.cuda.is_available()
    return is_nvidia and torch.cuda.get_device_capability(device) < (8, 0)
