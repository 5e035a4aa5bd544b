"""A swarm of child processes on loopback, none of which outlives its parent."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import psutil

from tepals.core.blocks import Blocks
from tepals.core.errors import TepalsError
from tepals.core.sanitize import one_line

_START_SECONDS = 1800.0  # loading a large model from a slow disk
_STOP_SECONDS = 5.0


@dataclass(frozen=True)
class Child:
    name: str
    pid: int
    log: Path

    def wait_for(self, pattern: str) -> str:
        """The first group of `pattern`, once a whole line of the log has it."""
        deadline = time.monotonic() + _START_SECONDS
        while not (found := re.search(pattern + r".*\n", text := self.log.read_text(errors="replace"))):
            if not psutil.pid_exists(self.pid) or time.monotonic() > deadline:
                last = self.log.read_text(errors="replace").strip().rpartition("\n")[2] or text
                raise TepalsError(f"The {self.name} did not start: {one_line(last)}")
            time.sleep(0.05)
        return found[1]

    def signal(self, number: int) -> None:
        """Reaches its libp2p daemon too."""
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            for member in [process, *process.children()]:
                member.send_signal(number)


class LocalSwarm:
    address: str

    def __enter__(self) -> Self:
        self._folder = TemporaryDirectory(prefix="tepals-swarm-")
        self._children: list[Child] = []
        # In a session of its own, Ctrl-C reaches only the parent. If the parent is killed, the pipe closes.
        self._nursery = subprocess.Popen(
            [sys.executable, "-m", "tepals.cli.forkserver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={name: value for name, value in os.environ.items() if name != "TEPALS_INITIAL_PEERS"},
            start_new_session=True,
        )
        return self

    def __exit__(self, *_: object) -> None:
        try:
            with suppress(subprocess.TimeoutExpired):
                self._nursery.communicate(timeout=_STOP_SECONDS if self._children else 0)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._nursery.pid, signal.SIGKILL)
            self._nursery.wait()
            self._folder.cleanup()

    def start_bootstrap(self) -> str:
        self.address = self._start_peer("bootstrap node", "bootstrap").wait_for(r"--initial_peers (\S+)")
        return self.address

    def start_server(self, model: str, blocks: Blocks, *flags: str) -> Child:
        arguments = [model, "--block_indices", str(blocks), "--initial_peers", self.address, *flags]
        arguments += ["--drain_timeout", "0"]  # the whole swarm stops at once, so sessions have nowhere to go
        return self._start_peer(f"server of blocks {blocks}", "serve", *arguments)

    def start_monitor(self) -> Child:
        history = str(Path(self._folder.name, "history.sqlite"))
        return self._start(
            "monitor", "monitor", "--initial_peers", self.address, "--port", "0", "--history_path", history
        )

    def start_gateway(self, model: str, *flags: str) -> Child:
        return self._start("gateway", "gateway", model, "--initial_peers", self.address, "--port", "0", *flags)

    def _start_peer(self, name: str, *arguments: str) -> Child:
        identity = str(Path(self._folder.name, f"{len(self._children)}.key"))
        return self._start(name, *arguments, "--host_maddrs", "/ip4/127.0.0.1/tcp/0", "--identity_path", identity)

    def _start(self, name: str, *arguments: str) -> Child:
        log = Path(self._folder.name, f"{len(self._children)}.log")
        log.touch()
        assert self._nursery.stdin and self._nursery.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([str(log), arguments]), file=self._nursery.stdin, flush=True)
        if not (pid := self._nursery.stdout.readline()):
            raise TepalsError(f"The {name} did not start: the process that starts the swarm has ended")
        self._children.append(Child(name, int(pid), log))
        return self._children[-1]
