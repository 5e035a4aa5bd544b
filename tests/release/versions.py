"""Starts peers and clients of the released code and of the working tree, through one interface."""

import io
import os
import pickle
import socket
import subprocess
import sys
import tarfile
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import Pipe
from pathlib import Path

import psutil
import pytest

from tests.release import programs
from tests.swarm import PATIENCE, Peer, Swarm

COMMIT = "257d5efe7a6cc580843f14cc9ad207e0092a9982"
ROOT = Path(__file__).parents[2]
VERSIONS = ["released", "current"]


class Release:
    """The released source in a folder, with a cache folder of its own, and the process that forks its peers."""

    def __init__(self, folder):
        self.source = folder / "src"
        self.cache = folder / "cache"
        self._folder = folder

    @contextmanager
    def running(self):
        self._extract()
        paths = os.pathsep.join([str(self.source), str(ROOT)])
        self._requests, theirs = socket.socketpair()
        with theirs:
            launcher = subprocess.Popen(
                [sys.executable, "-m", "tests.release.launcher", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": paths, "TEPALS_CACHE": str(self.cache)},
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        with launcher, self._requests:
            yield self

    def _extract(self):
        archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT, "src"], capture_output=True)
        if archive.returncode:
            reason = f"needs commit {COMMIT[:7]}: git fetch --unshallow ({archive.stderr.decode().strip()})"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extraction_filter = getattr(tarfile, "data_filter", None)  # it came with Python 3.11.4
            files.extractall(self._folder)

    def fork(self, log):
        """Returns the connection to a new process."""
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._requests, [bytes(log)], [theirs.fileno()])
        return ours


class _Process(psutil.Process):
    """The launcher's child, with the methods that `Peer` uses on a child of our own."""

    is_alive = psutil.Process.is_running
    join = psutil.Process.wait

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            super().kill()


class ReleasedPeer(Peer):
    def __init__(self, release, log):
        self.log_path = log
        self.killed = False
        log.touch()
        self._connection = release.fork(log)
        self.process = _Process(self.call(os.getpid))
        imported = self.call(programs.imported_files)
        assert imported and all(path.is_relative_to(release.source) for path in imported), "this is not the release"

    def begin(self, function, *args, **kwargs):
        # multiprocessing's own pickler would put tensors in shared memory.
        self._connection.send_bytes(pickle.dumps(partial(function, *args, **kwargs)))

    def call(self, function, *args, **kwargs):
        self.begin(function, *args, **kwargs)
        assert self._connection.poll(PATIENCE), f"waited {PATIENCE} s for {function}"
        result, traceback = pickle.loads(self._connection.recv_bytes())
        if traceback:
            raise RuntimeError(f"In the released code:\n{traceback}")
        return result


class Released(Swarm):
    """Every peer that it starts runs the released code."""

    def __init__(self, folder, release):
        super().__init__(folder)
        self._release = release

    def _fork(self):
        self.peers.append(ReleasedPeer(self._release, self.folder / f"released{len(self.peers)}.log"))
        return self.peers[-1]

    def command(self, *words, sabotage=None, machine=None):
        home = self.folder / (machine or f"released{len(self.peers)}")
        peer = self._fork()
        if sabotage is not None:
            peer.call(sabotage)
        peer.begin(programs.command, home, [str(word) for word in words])
        return peer

    def call(self, function, *args):
        return self._fork().call(function, *args)

    def runner(self, model, kind="AutoDistributedModelForCausalLM", **options):
        """Loads a client. Returns `run`, where `run(program, *args)` gives `program(client, *args)`."""
        peer = self._fork()
        peer.call(programs.load, model, kind, **{"initial_peers": [self.address], "audit_rate": 0} | options)
        return partial(peer.call, programs.run_on_loaded)


class Current(Swarm):
    """The same for the working tree, whose functions and clients run in the test's own process."""

    def call(self, function, *args):
        return function(*args)

    def runner(self, *args, **options):
        client = self.client(*args, **options)
        return lambda program, *rest: program(client, *rest)


@contextmanager
def both_versions(folder, release):
    """Yields a starter of peers for each of `VERSIONS`."""
    with Released(folder, release) as released, Current(folder) as current:
        yield {"released": released, "current": current}


def join(versions, address):
    """From here on, both versions' peers join the swarm at `address`."""
    for version in versions.values():
        version.address = address
