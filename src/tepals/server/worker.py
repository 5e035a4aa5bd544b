"""The loop that turns waiting steps into forward passes: schedule, run, record."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress

import torch

from tepals.core.errors import ForgottenError
from tepals.core.messages import Fault
from tepals.core.scheduler import Share
from tepals.model.packing import Segment
from tepals.model.span import Span
from tepals.server.sessions import Request, Sessions

logger = logging.getLogger(__name__)

_REPLAN_SECONDS = 1.0  # time alone can free pages, by making their holder idle
_SMOOTHING = 0.1


class Worker:
    """All bookkeeping stays on the event loop. The compute thread touches only tensors."""

    def __init__(self, span: Span, sessions: Sessions, compute: Executor, stall_timeout: float) -> None:
        self._span, self._sessions, self._compute, self._stall_timeout = span, sessions, compute, stall_timeout
        self.queue_seconds = 0.0  # how long steps have lately waited for their turn

    async def run(self) -> None:
        while True:
            self._sessions.changed.clear()
            if planned := self._sessions.next_pass():
                waited = time.monotonic() - planned[-1][0].job.payload.arrived_at
                if planned[-1][0].job.length == 1:
                    self.queue_seconds += _SMOOTHING * (waited - self.queue_seconds)
                await self._run_pass(planned)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPLAN_SECONDS):
                    await self._sessions.changed.wait()
            if not self._sessions.changed.is_set():
                self.queue_seconds = 0.0

    async def _run_pass(self, planned: Sequence[tuple[Share[Request], Segment]]) -> None:
        if len(planned) > 1 and self._span.family.cache != "paged":
            for member in planned:
                await self._run_pass([member])
            return
        shares, segments = zip(*planned, strict=True)
        try:
            outputs = await self._watched(segments, shares[0])
        except ForgottenError as error:
            self._sessions.refuse(shares[0].session, Fault.EVICTED, str(error))
            return
        except Exception as error:
            if len(planned) > 1:
                # A pass only writes at its own positions, so running a member again is harmless.
                for member in planned:
                    await self._run_pass([member])
            else:
                logger.error("A step failed, and its session was ended", exc_info=error)
                self._sessions.refuse(shares[0].session, Fault.FAILED, f"a step raised {type(error).__name__}")
            return
        for share, output in zip(shares, outputs, strict=True):
            self._sessions.finish(share, output)

    async def _watched(self, segments: Sequence[Segment], first: Share[Request]) -> list[torch.Tensor]:
        """Heartbeats go on while the compute thread hangs, so only the server itself can tell its clients."""
        loop = asyncio.get_running_loop()
        reason = f"its worker has made no progress for {self._stall_timeout:g} s"

        def give_up() -> None:
            logger.error("Refusing sessions, as %s", reason)
            self._sessions.unavailable = reason
            self._sessions.refuse_all(Fault.FAILED, reason)

        watchdog = loop.call_later(self._stall_timeout, give_up)
        try:
            return await loop.run_in_executor(self._compute, self._span.run, segments, first.session.blocks)
        finally:
            watchdog.cancel()
            if self._sessions.unavailable == reason:
                self._sessions.unavailable = None
