"""Runs orders, a thread and a session each, for as long as somebody waits for them."""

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
from tepals.gateway.tasks import Order
from tepals.gateway.tools import Call


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What is new in one choice."""

    index: int
    text: str
    tokens: int  # 0 if the scores are the prompt's
    scores: Sequence[Score]
    calls: Sequence[Call]
    finish: str | None
    route: list[RemoteSpan]


class Runner:
    def __init__(self, completer: Completer, config: GatewayConfig, metrics: Metrics) -> None:
        self._completer, self._config, self._metrics = completer, config, metrics
        # These threads run only small operations. With a team of helpers each, they would fight over the cores.
        self._threads = ThreadPoolExecutor(config.max_concurrency, "tepals-choice", torch.set_num_threads, (1,))
        self._admitted = 0  # choices that are running or waiting
        metrics.running.set_function(lambda: min(self._admitted, config.max_concurrency))
        metrics.waiting.set_function(lambda: max(0, self._admitted - config.max_concurrency))

    @asynccontextmanager
    async def running(
        self, plan: Callable[[], list[Order]], caller: str
    ) -> AsyncIterator[tuple[list[Order], AsyncIterator[Delta]]]:
        """Leaving the context ends the work at once, whether it is queued, waiting for a server, or generating."""
        began, loop, news = time.monotonic(), asyncio.get_running_loop(), asyncio.Queue[Delta | Exception]()
        self._check_room()
        # A thread cannot be stopped, so planning keeps its place until it ends, even if the caller has left.
        planning = loop.run_in_executor(None, plan)
        self._admitted += 1
        planning.add_done_callback(self._release)
        orders = await asyncio.shield(planning)
        self._check_room()  # others may have turned out to be large meanwhile

        def work(index: int, session: InferenceSession) -> None:
            try:
                with closing(session):
                    for delta in self._deltas(index, orders[index], session):
                        loop.call_soon_threadsafe(news.put_nowait, delta)
            except Exception as error:
                loop.call_soon_threadsafe(news.put_nowait, error)

        sessions = [self._completer.model.inference_session() for _ in orders]
        for session in sessions:
            session.scope = caller  # or the time of an answer would tell one caller what another has asked
        jobs = [loop.run_in_executor(self._threads, work, *each) for each in enumerate(sessions)]
        self._admitted += len(jobs)
        for job in jobs:
            job.add_done_callback(self._release)
        try:
            yield orders, self._collect(news, orders, began)
        finally:
            for job, session in zip(jobs, sessions, strict=True):
                job.cancel()
                session.interrupt()

    def _check_room(self) -> None:
        if self._admitted >= self._config.max_concurrency + self._config.max_queue:
            raise ApiError("The gateway's queue is full. Try again shortly", status=429, code="rate_limit_exceeded")

    def _release(self, job: asyncio.Future[Any]) -> None:
        self._admitted -= 1
        if not job.cancelled():
            job.exception()  # or asyncio would log one that nobody waited for, and it could quote the prompt

    async def _collect(
        self, news: asyncio.Queue[Delta | Exception], orders: Sequence[Order], began: float
    ) -> AsyncIterator[Delta]:
        unfinished, is_first = len(orders), True
        while unfinished:
            if isinstance(delta := await news.get(), Exception):
                raise delta
            if is_first:
                self._metrics.first_token.observe(time.monotonic() - began)
                self._metrics.prompt_tokens.inc(sum(len(order.task.prompt) for order in orders))
            self._metrics.new_tokens.inc(delta.tokens)
            unfinished, is_first = unfinished - (delta.finish is not None), False
            yield delta

    def _deltas(self, index: int, order: Order, session: InferenceSession) -> Iterator[Delta]:
        reader = order.new_reader() if order.new_reader else None
        for piece in self._completer.run(order.task, session):
            text, calls = reader.push(piece.text) if reader else piece.text, list[Call]()
            if reader and piece.finish:
                rest, calls = reader.finish()
                text += rest
            yield Delta(
                index=index,
                text=text,
                tokens=int(piece.token is not None),
                scores=piece.scores,
                calls=calls[:1] if order.one_call else calls,
                finish="tool_calls" if calls and piece.finish == "stop" else piece.finish,
                route=session.route,
            )
