"""Tensors as raw bytes, bit for bit. It avoids numpy, which has no bfloat16."""

import torch

from tepals.core.errors import InvalidRequestError
from tepals.core.frames import ITEM_BYTES, RawTensor

_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_BYTES}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def encode(tensor: torch.Tensor) -> RawTensor:
    if tensor.dtype not in _NAMES:
        raise InvalidRequestError(f"A tensor of {tensor.dtype} cannot be sent. Use one of {', '.join(_DTYPES)}")
    raw = RawTensor(_NAMES[tensor.dtype], tuple(tensor.shape), bytearray(tensor.nbytes))
    decode(raw).copy_(tensor.detach())
    return raw


def decode(raw: RawTensor) -> torch.Tensor:
    """The tensor shares `raw`'s memory."""
    if not raw.data:
        return torch.empty(raw.shape, dtype=_DTYPES[raw.dtype], device="cpu")
    return torch.frombuffer(raw.data, dtype=_DTYPES[raw.dtype]).view(raw.shape)
