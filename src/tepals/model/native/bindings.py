"""The types and functions of library.c, for ctypes."""

import ctypes
import logging
from ctypes import c_float, c_long, c_void_p
from functools import cache
from typing import Any

from tepals.model.native.build import BuildError, load_library

logger = logging.getLogger(__name__)

MAX_HEAD_SIZE, HEAD_MULTIPLE = 256, 8  # as in attention.h


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "panels bias"), *_fields(c_long, "outputs inputs"))


class Heads(ctypes.Structure):
    _fields_ = (*_fields(c_long, "heads key_heads size"), ("scale", c_float), *_fields(c_void_p, "keys values"))


class PageTables(ctypes.Structure):
    _fields_ = (*_fields(c_long, "tokens row_count"), *_fields(c_void_p, "rows pages slots attended"))


class Block(ctypes.Structure):
    _fields_ = (
        *_fields(Matrix, "qkv out gate_up down"),
        *_fields(c_void_p, "attention_gain mlp_gain"),
        ("epsilon", c_float),
        ("heads", Heads),
    )


class Pass(ctypes.Structure):
    _fields_ = (
        ("tables", PageTables),
        ("threads", c_long),
        *_fields(c_void_p, "position_ids frequencies"),
        ("rotary_gain", c_float),
        *_fields(c_void_p, "hidden scratch"),
    )


_ARGUMENTS = {
    "lanes": [],
    "scratch_width": [c_void_p],
    "run": [c_void_p, c_long, c_void_p],
    "mark_padding": [c_void_p, c_void_p],
    "attend": [c_void_p, c_void_p, c_void_p, c_void_p, c_long],
    "multiply": [c_void_p, c_void_p, c_long, c_void_p, c_long],
    "fits_bfloat16": [c_void_p, c_long],
    "pack": [c_void_p, c_void_p],
    "transpose": [c_void_p, c_void_p],
}


def library() -> ctypes.CDLL:
    if isinstance(loaded := _loaded(), str):
        raise BuildError(loaded)
    return loaded


def why_unavailable() -> str | None:
    """None if `library` works. Otherwise everything runs on torch's kernels."""
    return loaded if isinstance(loaded := _loaded(), str) else None


@cache
def _loaded() -> ctypes.CDLL | str:
    try:
        loaded = load_library()
    except BuildError as error:
        logger.info("A CPU would be faster with the native kernels, but %s", error)
        return str(error)
    for name, arguments in _ARGUMENTS.items():
        function = getattr(loaded, f"tepals_{name}")
        function.argtypes, function.restype = arguments, c_long
    return loaded
