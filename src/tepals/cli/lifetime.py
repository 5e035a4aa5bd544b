"""Runs a long-lived command until it is told to stop."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import uvloop

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_until_stopped(work: Coroutine[Any, Any, None], drain: Callable[[], bool] = lambda: False) -> int:
    """Runs `work` on uvloop. A stop signal calls `drain`, and cancels `work` unless that returns true."""

    async def supervise() -> None:
        loop = asyncio.get_running_loop()
        task = asyncio.create_task(work)
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
                loop.add_signal_handler(number, lambda: drain() or task.cancel())
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(supervise())
    return 0
