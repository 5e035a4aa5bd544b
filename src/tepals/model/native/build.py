"""Compiles the C sources into a shared library, in a few seconds, and keeps that in the cache folder."""

import ctypes
import hashlib
import os
import platform
import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from tepals.core.sanitize import one_line
from tepals.model.result_cache import CACHE_VARIABLE, cache_folder

_SOURCES = Path(__file__).parent
_THIS_PROCESSOR = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
_FLAGS = ("-O2", _THIS_PROCESSOR, "-ffp-contract=fast")
_COMPILE_SECONDS = 120


class BuildError(RuntimeError):
    """The library cannot be had. The message has the cause and the cure."""


def load_library() -> ctypes.CDLL:
    """Loads the library, building it if need be: in the cache folder, or else in a temporary one."""
    name = _name()
    try:
        return _load_from(cache_folder() / name)
    except (OSError, subprocess.SubprocessError) as error:
        cause = f"in {cache_folder()} ({_describe(error)})"
    try:
        with TemporaryDirectory(prefix="tepals-draft-") as folder:
            return _load_from(Path(folder, name))
    except subprocess.SubprocessError as error:
        raise BuildError(f"{_compiler()[0]} cannot compile it ({_describe(error)}). Set $CC to gcc or clang") from None
    except OSError as error:
        raise BuildError(
            f"it cannot be built and run {cause}, nor in a temporary folder ({_describe(error)}). "
            f"Set ${CACHE_VARIABLE} to a folder that is writable, and not mounted noexec"
        ) from None


def _name() -> str:
    """The compiler's macros name its version and the processor's features, so machines can share a cache folder."""
    try:
        key = hashlib.sha256(_compile("-dM", "-E", "-x", "c", os.devnull).encode())
    except (OSError, subprocess.SubprocessError) as error:
        raise BuildError(f"there is no working C compiler ({_describe(error)}). Install gcc, or set $CC") from None
    for source in sorted(_SOURCES.glob("*.[ch]")):
        key.update(source.read_bytes())
    return f"native-{key.hexdigest()[:32]}.so"


def _load_from(path: Path) -> ctypes.CDLL:
    if not _is_intact(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=2 * _COMPILE_SECONDS):
            if not _is_intact(path):  # another process may have built it meanwhile
                _build(path)
    return ctypes.CDLL(str(path))


def _is_intact(path: Path) -> bool:
    """Loading a truncated library would kill the process with SIGBUS, so its hash is kept beside it."""
    with suppress(OSError):
        return path.with_suffix(".sha256").read_bytes() == _digest(path)
    return False


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _build(path: Path) -> None:
    with TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        arguments = "-shared", "-fPIC", "-pthread", _SOURCES / "library.c", "-lm", "-o", draft
        try:
            _compile("-fopenmp", *arguments)
        except subprocess.CalledProcessError:
            _compile("-fopenmp-simd", *arguments)  # all that Apple's compiler has. team.h then starts its own threads
        path.with_suffix(".sha256").write_bytes(_digest(draft))
        draft.replace(path)


def _compiler() -> list[str]:
    return os.environ.get("CC", "").split() or ["cc"]


def _compile(*arguments: object) -> str:
    command = [*_compiler(), *_FLAGS, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, errors="replace", timeout=_COMPILE_SECONDS).stdout


def _describe(error: Exception) -> str:
    return one_line(str(getattr(error, "stderr", None) or error), 200)
