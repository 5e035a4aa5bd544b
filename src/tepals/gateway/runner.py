"""Runs generation tasks, each on its own thread and session, with a bounded queue for backpressure."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any

import torch

from tepals.client.session.session import InferenceSession
from tepals.client.text.completion import Completer, Score
from tepals.core.routing import RemoteSpan
from tepals.gateway.config import GatewayConfig
from tepals.gateway.errors import ApiError
from tepals.gateway.metrics import Metrics
from tepals.gateway.tasks import GenerationTask
from tepals.gateway.tools import Call


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one token, or the scoring of the prompt, adds to one choice."""

    index: int
    text: str
    tokens: int  # 0 if the scores are the prompt's
    scores: Sequence[Score]
    calls: Sequence[Call]
    finish: str | None
    route: list[RemoteSpan]


class Runner:
    """Admits requests, runs their tasks in a thread pool, and passes the deltas back to the event loop."""

    def __init__(self, completer: Completer, config: GatewayConfig, metrics: Metrics) -> None:
        self._completer = completer
        self._config = config
        self._metrics = metrics
        # These threads run only small operations. With an OpenMP pool each, they would oversubscribe the cores.
        self._threads = ThreadPoolExecutor(config.max_concurrency, "tepals-choice", torch.set_num_threads, (1,))
        self._admitted = 0  # choices that are running or waiting
        metrics.running.set_function(lambda: min(self._admitted, config.max_concurrency))
        metrics.waiting.set_function(lambda: max(0, self._admitted - config.max_concurrency))

    @asynccontextmanager
    async def running(
        self, build_tasks: Callable[[], list[GenerationTask]], caller: str
    ) -> AsyncIterator[tuple[list[GenerationTask], AsyncIterator[Delta]]]:
        """Builds and starts a request's tasks, and yields them with their deltas. Raises 429 if the queue is full.

        Leaving the context aborts the work at once, whether it is queued, waiting for a server, or generating.
        """
        began = time.monotonic()
        loop = asyncio.get_running_loop()
        outputs = asyncio.Queue[Delta | Exception]()
        self._check_capacity()
        # A thread cannot be stopped, so building holds a queue slot until it ends, even if the caller has left.
        building = loop.run_in_executor(None, build_tasks)
        self._admitted += 1
        building.add_done_callback(self._release)
        tasks = await asyncio.shield(building)
        self._check_capacity()  # other requests may have added many choices meanwhile

        def work(index: int, session: InferenceSession) -> None:
            try:
                with closing(session):
                    for delta in self._deltas(index, tasks[index], session):
                        loop.call_soon_threadsafe(outputs.put_nowait, delta)
            except Exception as error:
                loop.call_soon_threadsafe(outputs.put_nowait, error)

        sessions = [self._completer.model.inference_session() for _ in tasks]
        for session in sessions:
            session.scope = caller  # a prefix cache common to all keys would leak prompts through timing
        jobs = [loop.run_in_executor(self._threads, work, *each) for each in enumerate(sessions)]
        self._admitted += len(jobs)
        for job in jobs:
            job.add_done_callback(self._release)
        try:
            yield tasks, self._collect(outputs, tasks, began)
        finally:
            for job, session in zip(jobs, sessions, strict=True):
                job.cancel()
                session.interrupt()

    def _check_capacity(self) -> None:
        if self._admitted >= self._config.max_concurrency + self._config.max_queue:
            raise ApiError("The gateway's queue is full. Try again shortly", status=429, code="rate_limit_exceeded")

    def _release(self, job: asyncio.Future[Any]) -> None:
        self._admitted -= 1
        if not job.cancelled():
            job.exception()  # asyncio logs an exception that nobody retrieves, and it could quote the prompt

    async def _collect(
        self, outputs: asyncio.Queue[Delta | Exception], tasks: Sequence[GenerationTask], began: float
    ) -> AsyncIterator[Delta]:
        unfinished = len(tasks)
        is_first = True
        while unfinished:
            if isinstance(delta := await outputs.get(), Exception):
                raise delta
            if is_first:
                self._metrics.first_token.observe(time.monotonic() - began)
                self._metrics.prompt_tokens.inc(sum(len(task.prompt) for task in tasks))
            self._metrics.new_tokens.inc(delta.tokens)
            unfinished -= delta.finish is not None
            is_first = False
            yield delta

    def _deltas(self, index: int, task: GenerationTask, session: InferenceSession) -> Iterator[Delta]:
        parser = task.new_parser() if task.new_parser else None
        for output in self._completer.run(task, session):
            text = parser.push(output.text) if parser else output.text
            calls: list[Call] = []
            if parser and output.finish:
                rest, calls = parser.finish()
                text += rest
            yield Delta(
                index=index,
                text=text,
                tokens=int(output.token is not None),
                scores=output.scores,
                calls=calls[:1] if task.single_call else calls,
                finish="tool_calls" if calls and output.finish == "stop" else output.finish,
                route=session.route,
            )
