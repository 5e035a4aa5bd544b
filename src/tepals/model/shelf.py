"""Keeps the weight files that Tepals fetched within a size. Anything else in the Hub's cache is never touched.

Each file that we fetch has a note in `.tepals/fetched-v1`, which says where it is and how large. A note's time is its
file's last use, and a shared lock on it means that some process is fetching or reading that file now.
"""

import fcntl
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock

from tepals.core.errors import CheckpointError


class _Note(msgspec.Struct):
    path: str  # in a snapshot, relative to the cache
    size: int


def discard(path: Path) -> None:
    """Removes a snapshot's file, and the blob that it links to."""
    path.resolve().unlink(missing_ok=True)
    path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Shelf:
    cache: Path
    max_bytes: int | None

    @contextmanager
    def holding(self, path: Path, size: int, is_present: bool) -> Iterator[None]:
        """Makes room for a file that is absent, and keeps it from being evicted meanwhile."""
        notes, relative = self.cache / ".tepals" / "fetched-v1", str(path.relative_to(self.cache))
        note = notes / f"{hashlib.sha256(relative.encode()).hexdigest()[:32]}.json"
        with ExitStack() as held:
            if note.exists() or not is_present:
                notes.mkdir(parents=True, exist_ok=True)
                with FileLock(notes / "lock"):
                    if not path.exists():
                        self._make_room(sorted(set(notes.glob("*.json")) - {note}), path.name, size)
                    note.write_bytes(msgspec.json.encode(_Note(relative, size)))
                    fcntl.flock(held.enter_context(note.open()), fcntl.LOCK_SH)
            yield

    def _make_room(self, notes: list[Path], name: str, size: int) -> None:
        if self.max_bytes is not None:
            fetched = {note: entry for note in notes if (entry := _read(note))}
            excess = sum(entry.size for entry in fetched.values()) + size - self.max_bytes
            for note in sorted(fetched, key=lambda note: note.stat().st_mtime_ns):
                if excess > 0 and size <= self.max_bytes and self._evict(note, fetched[note]):
                    excess -= fetched[note].size
            if excess > 0:
                raise CheckpointError(
                    f"{name} has {size:,} bytes, which do not fit in {self.max_bytes:,} beside the files that are in "
                    "use. Raise --max_disk_space"
                )
        if size > (free := shutil.disk_usage(self.cache).free):
            raise CheckpointError(
                f"{name} has {size:,} bytes, but the disk of {self.cache} has {free:,} free. Give another --cache_dir"
            )

    def _evict(self, note: Path, entry: _Note) -> bool:
        with note.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            if (self.cache / entry.path).resolve().is_relative_to(self.cache.resolve()):
                discard(self.cache / entry.path)
            note.unlink()
        return True


def _read(note: Path) -> _Note | None:
    try:
        return msgspec.json.decode(note.read_bytes(), type=_Note)
    except msgspec.DecodeError:
        return None
