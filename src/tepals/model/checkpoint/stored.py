"""A tensor that stays in its safetensors file, and is read by rows."""

import json
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, SupportsIndex

import torch

from tepals.core.errors import CheckpointError

_DTYPES = {  # by safetensors' names
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "U8": torch.uint8,
}


class StoredFile:
    """An open safetensors file. Threads and forked children can share it.

    It is kept open, so it may be deleted, evicted or replaced. It is read, and not mapped, since a mapping would answer
    a file that is overwritten in place with wrong values or SIGBUS, and its pages would count as our memory.
    """

    def __init__(self, path: Path) -> None:
        """`path` has been checked by `safe_open`, which does not tell where a tensor lies."""
        self._path = path
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file).atexit = False
        self._stamp = self._current_stamp()

    def tensors(self) -> dict[str, "StoredTensor"]:
        """Those of its tensors that may hold weights or their scales."""
        header_bytes = int.from_bytes(os.pread(self._file, 8, 0), "little")
        entries = json.loads(os.pread(self._file, header_bytes, 8))
        entries.pop("__metadata__", None)
        return {
            name: StoredTensor(self, 8 + header_bytes + entry["data_offsets"][0], torch.Size(entry["shape"]), dtype)
            for name, entry in entries.items()
            if (dtype := _DTYPES.get(entry["dtype"]))
        }

    def read(self, offsets: Sequence[int], size: int) -> bytearray:
        """Reads `size` bytes from each of `offsets`."""
        data = bytearray(len(offsets) * size)
        try:
            for nth, offset in enumerate(offsets):
                rest = memoryview(data)[nth * size : (nth + 1) * size]
                while rest and (count := os.preadv(self._file, [rest[: 1 << 30]], offset + size - len(rest))):
                    rest = rest[count:]
            is_intact = self._current_stamp() == self._stamp
        except OSError as error:
            raise CheckpointError(f"Cannot read {self._path}: {error.strerror}") from None
        if not is_intact:
            raise CheckpointError(f"{self._path} has changed while the model was reading from it. Load the model again")
        return data

    def _current_stamp(self) -> tuple[int, int]:
        stat = os.fstat(self._file)
        return stat.st_size, stat.st_mtime_ns


@dataclass(frozen=True)
class StoredTensor:
    """Gives rows as a tensor does, for a slice or a list of numbers."""

    file: StoredFile
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def __getitem__(self, rows: slice | list[int]) -> torch.Tensor:
        if isinstance(rows, slice):
            wanted = range(self.shape[0])[rows]
            return self._read([wanted.start], len(wanted))
        if rows and not 0 <= min(rows) <= max(rows) < self.shape[0]:
            raise IndexError(f"index out of range in a table of {self.shape[0]} rows")
        return self._read(rows, 1)

    def whole(self) -> torch.Tensor:
        return replace(self, shape=torch.Size([1, *self.shape]))[:][0]

    def unbind(self) -> list[Self]:
        """Its parts along the first dimension, such as each expert's matrix."""
        return [replace(self, offset=self._offset_of(nth), shape=self.shape[1:]) for nth in range(self.shape[0])]

    def _offset_of(self, row: int) -> int:
        return self.offset + row * self.shape[1:].numel() * self.dtype.itemsize

    def _read(self, starts: Sequence[int], length: int) -> torch.Tensor:
        """Reads `length` rows from each of `starts`."""
        data = self.file.read([self._offset_of(start) for start in starts], self._offset_of(length) - self.offset)
        numbers = torch.frombuffer(data, dtype=self.dtype) if data else torch.empty(0, dtype=self.dtype, device="cpu")
        return numbers.view(len(starts) * length, *self.shape[1:])

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles as a tensor, since the file may not be there for the reader."""
        return self.whole().__reduce_ex__(protocol)
