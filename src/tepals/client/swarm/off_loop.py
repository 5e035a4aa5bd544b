"""Keeps hashing and large copies off the client's event loop, where they would hold up every other session."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


async def off_loop(work: Callable[[], Result]) -> Result:
    """Like `asyncio.to_thread`, whose executor refuses work once the main thread has ended, though others go on."""
    future = Future[Result]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tepals-copy", daemon=True).start()
    return await asyncio.wrap_future(future)
