"""The one thread that runs a server's model. An executor would add two futures, and their locks, to each step."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class ComputeThread:
    def __init__(self) -> None:
        self._calls = SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None]()

    def start(self) -> None:
        threading.Thread(target=self._work, name="tepals-compute", daemon=True).start()

    def stop(self) -> None:
        self._calls.put(None)

    def run(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        self._calls.put((work, future := asyncio.get_running_loop().create_future()))
        return future

    def _work(self) -> None:
        while call := self._calls.get():
            _do(*call)
            del call  # it may hold a span that is about to be freed


def _do(work: Callable[[], Any], future: asyncio.Future[Any]) -> None:
    try:
        result = work()
    except Exception as error:
        _settle(future, future.set_exception, error)
        del future  # the error's traceback holds this frame, and a cycle would keep the work's tensors alive
    else:
        _settle(future, future.set_result, result)


def _settle(future: asyncio.Future[Any], setter: Callable[[Any], None], outcome: Any) -> None:
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(lambda: None if future.done() else setter(outcome))
