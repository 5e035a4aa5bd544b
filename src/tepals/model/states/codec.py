"""Tensors as raw bytes, bit for bit. It avoids numpy, which has no bfloat16."""

import ctypes

import torch

from tepals.core.errors import InvalidRequestError
from tepals.core.frames import ITEM_BYTES, RawTensor

_SMALL_BYTES = 32 << 10
_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_BYTES}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def small_bytes(tensor: torch.Tensor) -> bytes | None:
    """A copy of a small tensor's memory, if it is plain. After a pass has flushed the CPU's caches, torch is slower."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
    return (
        ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if is_plain and 0 < tensor.nbytes <= _SMALL_BYTES else None
    )


def encode(tensor: torch.Tensor) -> RawTensor:
    if tensor.dtype not in _NAMES:
        raise InvalidRequestError(f"A tensor of {tensor.dtype} cannot be sent. Use one of {', '.join(_DTYPES)}")
    if (data := small_bytes(tensor)) is not None:
        return RawTensor(_NAMES[tensor.dtype], tuple(tensor.shape), bytearray(data))
    raw = RawTensor(_NAMES[tensor.dtype], tuple(tensor.shape), bytearray(tensor.nbytes))
    decode(raw).copy_(tensor.detach())
    return raw


def decode(raw: RawTensor) -> torch.Tensor:
    """The tensor shares `raw`'s memory."""
    if not raw.data:
        return torch.empty(raw.shape, dtype=_DTYPES[raw.dtype], device="cpu")
    return torch.frombuffer(raw.data, dtype=_DTYPES[raw.dtype]).view(raw.shape)


def as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`to`, without its cost where there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
