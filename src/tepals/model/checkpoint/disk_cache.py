"""LRU eviction of the weight files that Tepals downloaded. Anything else in the Hub's cache is never touched.

Each such file has a JSON note in `.tepals/fetched-v1`, with its path and size. The note's modification time is the
file's last use, and a shared lock on the note means that some process is downloading or reading the file. An
unfinished download lies beside its note, as a `.part` file.
"""

import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock

from tepals.core.errors import CheckpointError


class _Note(msgspec.Struct):
    path: str  # in a snapshot, relative to the cache
    size: int
    stamp: tuple[int, int] | None = None  # the inode and time of the file that we fetched, once it is whole


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_ino, path.stat().st_mtime_ns


@dataclass(frozen=True)
class DiskCache:
    """Keeps our downloads in the Hub's cache folder `cache` within `max_bytes`, across processes."""

    cache: Path
    max_bytes: int | None

    @contextmanager
    def holding(self, path: Path, blob: Path, size: int, fetch: Callable[[Path], None]) -> Iterator[None]:
        """Pins the snapshot file `path` against eviction. If it is absent, `fetch` first completes a `.part` file."""
        notes = self.cache / ".tepals" / "fetched-v1"
        relative = str(path.relative_to(self.cache))
        note = notes / f"{hashlib.sha256(relative.encode()).hexdigest()[:32]}.json"

        def is_absent() -> bool:
            return not (path.exists() or blob.exists())

        with ExitStack() as held:
            if note.exists() or is_absent():
                notes.mkdir(parents=True, exist_ok=True)
                with FileLock(notes / "lock"):
                    if is_absent():
                        self._make_room(note, path.name, size)
                        note.write_bytes(msgspec.json.encode(_Note(relative, size)))
                    note.touch()
                    fcntl.flock(held.enter_context(note.open()), fcntl.LOCK_SH)
                with FileLock(note.with_suffix(".lock")):
                    if is_absent():
                        fetch(part := note.with_suffix(".part"))
                        note.write_bytes(msgspec.json.encode(_Note(relative, size, _stamp(part))))
                        blob.parent.mkdir(exist_ok=True)
                        part.replace(blob)
            yield

    def _make_room(self, own: Path, name: str, size: int) -> None:
        """Evicts the least recently used files until `size` more bytes fit, and checks that the disk has room."""
        if self.max_bytes is not None:
            fetched = {note: entry for note in own.parent.glob("*.json") if note != own and (entry := _read(note))}
            excess = sum(entry.size for entry in fetched.values()) + size - self.max_bytes
            for note in sorted(fetched, key=lambda note: note.stat().st_mtime_ns):
                if excess > 0 and size <= self.max_bytes and self._evict(note, fetched[note]):
                    excess -= fetched[note].size
            if excess > 0:
                raise CheckpointError(
                    f"{name} has {size:,} bytes, which do not fit in {self.max_bytes:,} beside the files that are in "
                    "use. Raise --max_disk_space"
                )
        part = own.with_suffix(".part")
        if size - (part.stat().st_size if part.exists() else 0) > (free := shutil.disk_usage(self.cache).free):
            raise CheckpointError(
                f"{name} has {size:,} bytes, but the disk of {self.cache} has {free:,} free. Give another --cache_dir"
            )

    def _evict(self, note: Path, entry: _Note) -> bool:
        """Deletes a file and its note. Returns False if some process is using the file."""
        with note.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            link = self.cache / entry.path
            # The stamp tells our file from one that another program fetched after ours failed or was deleted.
            if link.exists() and _stamp(link) == entry.stamp and link.resolve().is_relative_to(self.cache.resolve()):
                link.resolve().unlink()
                link.unlink(missing_ok=True)
            note.with_suffix(".part").unlink(missing_ok=True)
            note.unlink()
        return True


def _read(note: Path) -> _Note | None:
    try:
        return msgspec.json.decode(note.read_bytes(), type=_Note)
    except msgspec.DecodeError:
        return None
