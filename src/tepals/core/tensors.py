"""Tensors as they travel, with no torch."""

from typing import NamedTuple

COMPRESSIONS = ("float16", "bfloat16", "int8")
ITEM_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "int64": 8, "int16": 2, "int8": 1, "uint8": 1}


class RawTensor(NamedTuple):
    """A tensor as it travels: row-major and little-endian."""

    dtype: str
    shape: tuple[int, ...]
    data: bytearray
