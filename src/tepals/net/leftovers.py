"""Removes what a killed process left in the temporary folder: its daemon's sockets, and drafts of files."""

import errno
import os
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

SOCKETS = "/tmp/tepals-socket-"  # a socket's path must be short, so TMPDIR is of no use
DRAFTS = "tepals-draft-"  # of folders in the temporary one

_SOCKET_SECONDS, _DRAFT_SECONDS = 60.0, 3600.0  # a younger one may belong to a process that is starting


def remove_leftovers() -> None:
    for path in Path(SOCKETS).parent.glob(f"{Path(SOCKETS).name}*.sock"):
        with suppress(OSError):
            if _is_ours_and_older(path, _SOCKET_SECONDS) and _is_deaf(path):
                path.unlink()
    for path in Path(tempfile.gettempdir()).glob(f"{DRAFTS}*"):
        with suppress(OSError):
            if _is_ours_and_older(path, _DRAFT_SECONDS):
                shutil.rmtree(path)


def _is_ours_and_older(path: Path, seconds: float) -> bool:
    status = path.lstat()
    return status.st_uid == os.getuid() and time.time() - status.st_mtime > seconds


def _is_deaf(path: Path) -> bool:
    """A datagram finds out without connecting: a live stream socket refuses its type, and a dead one refuses it all."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(str(path)) == errno.ECONNREFUSED
