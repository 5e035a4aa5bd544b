"""Tells what an error says about the device: that it is full, that it is broken, or nothing."""

import re

import torch

from tepals.core.errors import TepalsError

_FULL = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED")
_OF_THE_DEVICE = re.compile(r"\b(CUDA|HIP) error|Triton Error|cuDNN error")


class DeviceError(TepalsError):
    """The device has failed, and only a new process can use it again."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_FULL.search(str(error)))


def is_device_error(error: BaseException) -> bool:
    """Whether the driver reported it. Most such errors are sticky: all later work fails too, until the process ends."""
    is_reported = isinstance(error, torch.AcceleratorError) or _OF_THE_DEVICE.search(str(error))
    return bool(is_reported) and not is_out_of_memory(error)


def responds(device: torch.device) -> bool:
    """Whether the device can still compute. One that is merely full counts as working."""
    try:
        return float(torch.ones(2, device=device).sum()) == 2
    except RuntimeError as error:
        return is_out_of_memory(error)
