"""Runs a long-lived command until it is told to stop."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_until_stopped(
    work: Coroutine[Any, Any, None], drain: Callable[[], bool] = lambda: False, *, exit_with_stdin: bool
) -> int:
    """A signal cancels `work`, unless `drain` can end it gently. So does the end of an input that a parent holds."""

    async def supervise() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(work)

        def watch_stdin() -> None:
            while os.read(sys.stdin.fileno(), 4096):
                pass
            loop.call_soon_threadsafe(task.cancel)

        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
                loop.add_signal_handler(number, lambda: drain() or task.cancel())
        if exit_with_stdin:
            threading.Thread(target=watch_stdin, daemon=True).start()
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(supervise())
    return 0
