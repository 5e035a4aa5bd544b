"""A matrix that stays in its safetensors file, and is read by rows."""

import json
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self, SupportsIndex

import torch

from tepals.core.errors import CheckpointError

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}  # by safetensors' names


class StoredMatrix:
    """Gives rows as a tensor does, for a slice or a list of numbers. Threads and forked children can share it.

    The file is kept open, so it may be deleted, evicted or replaced. It is read, and not mapped, since a mapping would
    answer a file that is overwritten in place with wrong values or SIGBUS, and its pages would count as our memory.
    """

    def __init__(self, path: Path, name: str) -> None:
        """`path` has been checked by `safe_open`, which does not tell where a tensor lies."""
        self._path = path
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file).atexit = False
        self._stamp = self._current_stamp()
        header_bytes = int.from_bytes(os.pread(self._file, 8, 0), "little")
        entry = json.loads(os.pread(self._file, header_bytes, 8))[name]
        self.shape = torch.Size(entry["shape"])
        self.dtype = FLOATS[entry["dtype"]]
        self._offset = 8 + header_bytes + entry["data_offsets"][0]
        self._row_bytes = self.shape[1] * self.dtype.itemsize

    def __getitem__(self, rows: slice | list[int]) -> torch.Tensor:
        if isinstance(rows, slice):
            wanted = range(self.shape[0])[rows]
            return self._read([wanted.start], len(wanted), len(wanted))
        if rows and not 0 <= min(rows) <= max(rows) < self.shape[0]:
            raise IndexError(f"index out of range in a table of {self.shape[0]} rows")
        return self._read(rows, 1, len(rows))

    def _read(self, starts: Iterable[int], length: int, total: int) -> torch.Tensor:
        """Reads `length` rows from each of `starts`, which makes `total` rows."""
        if not total:
            return torch.empty(0, self.shape[1], dtype=self.dtype, device="cpu")
        data = bytearray(total * self._row_bytes)
        size = length * self._row_bytes
        try:
            for nth, start in enumerate(starts):
                rest, offset = memoryview(data)[nth * size : (nth + 1) * size], self._offset + start * self._row_bytes
                while rest and (count := os.preadv(self._file, [rest[: 1 << 30]], offset)):
                    rest, offset = rest[count:], offset + count
            is_intact = self._current_stamp() == self._stamp
        except OSError as error:
            raise CheckpointError(f"Cannot read {self._path}: {error.strerror}") from None
        if not is_intact:
            raise CheckpointError(f"{self._path} has changed while the model was reading from it. Load the model again")
        return torch.frombuffer(data, dtype=self.dtype).view(total, -1)

    def _current_stamp(self) -> tuple[int, int]:
        stat = os.fstat(self._file)
        return stat.st_size, stat.st_mtime_ns

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles as a tensor, since the file may not be there for the reader."""
        return self[:].__reduce_ex__(protocol)
