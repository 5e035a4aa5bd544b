"""Starts commands for `LocalSwarm`, and ends them when its input closes.

Importing the libraries is most of a command's start, so it is done once, here, and each command is a fork.
"""

import gc
import json
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module

import psutil

from tepals.cli.main import main

_STOP_SECONDS = 3.0
_FORKS_SAFELY = sys.platform == "linux"  # Apple's libraries do not survive a fork


def _become(log: str, words: list[str]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for source, target in (os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2):
        os.dup2(source, target)
    if not _FORKS_SAFELY:
        os.execv(sys.executable, [sys.executable, "-m", "tepals", *words])
    main(words)


def _serve_orders() -> None:
    """Each line of input is a log's path and a command's words. The answer is the process's id."""
    if _FORKS_SAFELY:
        for module in ("tepals.server.server", "tepals.gateway.app", "tepals.monitor.service", "tepals.client.hf.auto"):
            import_module(module)
        gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a command that has ended is seen to be gone
    with suppress(BrokenPipeError):
        for line in sys.stdin:
            if (pid := os.fork()) == 0:
                _become(*json.loads(line))
            print(pid, flush=True)


def _stop_all() -> None:
    children = psutil.Process().children()
    for child in children:
        child.terminate()
    psutil.wait_procs(children, _STOP_SECONDS)


if __name__ == "__main__":
    _serve_orders()
    try:
        _stop_all()
    finally:
        os.killpg(0, signal.SIGKILL)
