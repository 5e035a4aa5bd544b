"""Memory for weights in huge pages, which a processor reads faster. A page is freed with the last tensor in it."""

import mmap
import threading
from contextlib import suppress

import torch
from torch.utils.dlpack import from_dlpack

_ARENA_BYTES = 16 << 20


class _Arena:
    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> torch.Tensor:
        if nbytes >= _ARENA_BYTES // 2:
            return _mapped(nbytes)
        with self._lock:
            if nbytes > len(self._rest):
                self._rest = _mapped(_ARENA_BYTES)
            # A view would take the whole arena along into a copy or a pickle.
            taken, self._rest = from_dlpack(self._rest[:nbytes]), self._rest[nbytes:]
        return taken


def _mapped(nbytes: int) -> torch.Tensor:
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


huge_bytes = _Arena().take
