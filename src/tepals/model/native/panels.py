"""A matrix in bfloat16, in the panel layout that matrix.h multiplies by."""

import mmap
import threading
from contextlib import suppress
from ctypes import byref
from typing import Self

import torch
from torch.utils.dlpack import from_dlpack

from tepals.model.native.bindings import Matrix, library

_ARENA_BYTES = 16 << 20


class _Arena:
    """Hands out memory in huge pages, which a processor reads faster. They are freed with the last tensor in them."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> torch.Tensor:
        if nbytes >= _ARENA_BYTES // 2:
            return _huge(nbytes)
        with self._lock:
            if nbytes > len(self._rest):
                self._rest = _huge(_ARENA_BYTES)
            # A view would take the whole arena along into a copy or a pickle.
            taken, self._rest = from_dlpack(self._rest[:nbytes]), self._rest[nbytes:]
        return taken


def _huge(nbytes: int) -> torch.Tensor:
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


_ARENA = _Arena()


def fits_bfloat16(weight: torch.Tensor) -> bool:
    """Whether a matrix on the CPU loses nothing in bfloat16."""
    weight = weight.float().contiguous()
    return bool(library().tepals_fits_bfloat16(weight.data_ptr(), weight.numel()))


class Panels:
    def __init__(self, outputs: int, inputs: int, bias: torch.Tensor | None, *, lasting: bool) -> None:
        """Unless it is `lasting`, it takes no huge pages."""
        self.shape = outputs, inputs
        self._bias = None if bias is None else bias.detach().float().contiguous()
        lanes = library().tepals_lanes()
        nbytes = -(-outputs // (2 * lanes)) * inputs * lanes * 4
        memory = _ARENA.take(nbytes) if lasting else torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        self._pairs = memory.view(torch.bfloat16).view(-1, inputs, lanes, 2)

    @classmethod
    def of(cls, weight: torch.Tensor, bias: torch.Tensor | None) -> Self:
        weight = weight.float().contiguous()
        if not fits_bfloat16(weight):
            raise OverflowError("a weight has more digits than bfloat16")
        panels = cls(len(weight), weight.shape[1], bias, lasting=True)
        library().tepals_pack(byref(panels.matrix), weight.data_ptr())
        return panels

    @property
    def matrix(self) -> Matrix:
        """The matrix for C. It is made anew each time, as a copy of this object has other addresses."""
        return Matrix(self._pairs.data_ptr(), None if self._bias is None else self._bias.data_ptr(), *self.shape)

    def transposed(self) -> "Panels":
        turned = Panels(self.shape[1], self.shape[0], None, lasting=False)
        library().tepals_transpose(byref(self.matrix), byref(turned.matrix))
        return turned

    def dense(self) -> torch.Tensor:
        return self._pairs.permute(0, 3, 2, 1).flatten(0, 2)[: self.shape[0]]

    def multiply(self, states: torch.Tensor) -> torch.Tensor:
        outputs, inputs = self.shape
        if states.shape[-1] != inputs or not states.is_cpu:
            raise RuntimeError(f"a matrix on the CPU with {inputs} inputs was given {states.shape} on {states.device}")
        rows = states.float().contiguous()
        product = rows.new_empty(*rows.shape[:-1], outputs)
        work = rows.data_ptr(), rows.numel() // inputs, product.data_ptr(), torch.get_num_threads()
        library().tepals_multiply(byref(self.matrix), *work)
        return product.to(states.dtype)
