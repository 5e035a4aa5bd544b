"""Memory for weights in huge pages, which a processor reads faster. A page is freed with the last tensor in it."""

import mmap
import threading
from contextlib import suppress

import torch

_ARENA_BYTES = 16 << 20


class _Arena:
    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._used = 0
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> torch.Tensor:
        if nbytes >= _ARENA_BYTES // 2:
            return torch.frombuffer(_mapped(nbytes), dtype=torch.uint8)
        with self._lock:
            if self._memory is None or self._used + nbytes > _ARENA_BYTES:
                self._release_rest()
                self._memory = _mapped(_ARENA_BYTES)
                self._used = 0
            self._used += nbytes
            return torch.frombuffer(self._memory, dtype=torch.uint8, count=nbytes, offset=self._used - nbytes)

    def _release_rest(self) -> None:
        """The last huge page that was touched would otherwise take memory in full."""
        if self._memory is not None and (start := self._used + -self._used % mmap.PAGESIZE) < _ARENA_BYTES:
            with suppress(AttributeError, OSError):
                self._memory.madvise(mmap.MADV_NOHUGEPAGE, start)
                self._memory.madvise(mmap.MADV_DONTNEED, start)


def _mapped(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


huge_bytes = _Arena().take
