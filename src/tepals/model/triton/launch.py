"""Starts a kernel. Every launch goes through here, so tests can count them, or compile them for another card."""

from functools import cache
from typing import Any

import torch
import triton
from triton.errors import TritonError

from tepals.core.sanitize import one_line
from tepals.model.triton.support import KernelError

if IS_INTERPRETED := triton.knobs.runtime.interpret:
    from tepals.model.triton.interpreter import mend_interpreter

    mend_interpreter()


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **options: Any) -> None:
    """It runs on the device of its `first` argument. Triton itself would take the thread's current one."""
    try:
        with torch.cuda.device_of(first):
            kernel[grid](first, *arguments, **options)
    except TritonError as error:
        raise KernelError(f"Triton cannot run {kernel.__name__}: {one_line(str(error)[-300:], 300)}") from error
