"""The optional native kernel for CPUs. It is compiled for this very processor when first needed, in a few seconds."""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
from ctypes import c_float, c_long, c_void_p
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from tepals.core.sanitize import one_line
from tepals.model.result_cache import cache_folder

logger = logging.getLogger(__name__)

MAX_HEAD_SIZE, HEAD_MULTIPLE = 256, 8

_SOURCES = Path(__file__).parent
_FLAGS = [
    "-O2",
    "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native",
    "-ffp-contract=fast",
]
_THREADS = ("-fopenmp", "-fopenmp-simd")  # Apple's compiler has only the second, which uses one core
_COMPILE_SECONDS = 120


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "panels bias"), *_fields(c_long, "outputs inputs"))


class Heads(ctypes.Structure):
    _fields_ = (*_fields(c_long, "heads key_heads size"), ("scale", c_float), *_fields(c_void_p, "keys values"))


class Block(ctypes.Structure):
    _fields_ = (
        *_fields(Matrix, "qkv out gate_up down"),
        *_fields(c_void_p, "attention_gain mlp_gain"),
        ("epsilon", c_float),
        ("heads", Heads),
    )


class Pass(ctypes.Structure):
    _fields_ = (
        *_fields(c_long, "tokens row_count threads"),
        *_fields(c_void_p, "rows pages slots position_ids mask attended frequencies"),
        ("rotary_gain", c_float),
        *_fields(c_void_p, "hidden scratch"),
    )


_ARGUMENTS = {
    "lanes": [],
    "scratch_width": [c_void_p],
    "run": [c_void_p, c_long, c_void_p],
    "multiply": [c_void_p, c_void_p, c_long, c_void_p, c_long],
    "fits_bfloat16": [c_void_p, c_long],
    "pack": [c_void_p, c_void_p],
    "transpose": [c_void_p, c_void_p],
}


@cache
def library() -> ctypes.CDLL | None:
    """None if it cannot be had. Everything then runs on torch's kernels."""
    try:
        loaded = ctypes.CDLL(str(_built()))
    except (OSError, subprocess.SubprocessError) as error:
        reason = one_line(getattr(error, "stderr", None) or str(error), 200)
        logger.info("The native kernel cannot be built (%s). With a C compiler, a CPU would be faster", reason)
        return None
    for name, arguments in _ARGUMENTS.items():
        function = getattr(loaded, f"tepals_{name}")
        function.argtypes, function.restype = arguments, c_long
    return loaded


def _compile(*arguments: object) -> str:
    command = [*(os.environ.get("CC") or "cc").split(), *_FLAGS, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=_COMPILE_SECONDS).stdout


def _built() -> Path:
    # The compiler's macros name its version and the processor's features, so machines can share a cache folder.
    key = hashlib.sha256(_compile("-dM", "-E", "-x", "c", os.devnull).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        key.update(source.read_bytes())
    path = cache_folder() / f"native-{key.hexdigest()[:32]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock"), timeout=2 * _COMPILE_SECONDS):
        if not path.exists():
            with TemporaryDirectory(dir=path.parent) as scratch:
                rest = "-shared", "-fPIC", _SOURCES / "library.c", "-lm", "-o", Path(scratch, path.name)
                try:
                    _compile(_THREADS[0], *rest)
                except subprocess.CalledProcessError:
                    _compile(_THREADS[1], *rest)
                Path(scratch, path.name).replace(path)
    return path
