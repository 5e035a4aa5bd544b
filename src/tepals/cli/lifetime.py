"""Runs a long-lived command until it is told to stop."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_until_stopped(work: Coroutine[Any, Any, None], *, exit_with_stdin: bool) -> int:
    """A signal cancels `work`, which then cleans up. So does the end of standard input, if a parent holds it."""

    async def supervise() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(work)

        def watch_stdin() -> None:
            while os.read(sys.stdin.fileno(), 4096):
                pass
            loop.call_soon_threadsafe(task.cancel)

        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
                loop.add_signal_handler(number, task.cancel)
        if exit_with_stdin:
            threading.Thread(target=watch_stdin, daemon=True).start()
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(supervise())
    return 0
