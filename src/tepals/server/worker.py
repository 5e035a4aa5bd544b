"""The loop that turns waiting steps into forward passes: schedule, run, record."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from tepals.core.blocks import Blocks
from tepals.core.errors import ForgottenError
from tepals.core.messages import Fault, RefusedError
from tepals.model.attention.batch import Segment
from tepals.model.span import Span
from tepals.server.compute import ComputeThread
from tepals.server.handler import Handler
from tepals.server.sessions import StepJob
from tepals.server.training import TrainingJob

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_TRAINING_FRACTION = 0.2  # of the time, when inference would take it all
_RESCHEDULE_SECONDS = 1.0  # time alone can free pages, by making their holder idle
_SMOOTHING = 0.1


class Worker:
    """Runs passes one at a time. Scheduling stays on the event loop, and the compute thread touches only tensors."""

    def __init__(self, span: Span, handler: Handler, compute: ComputeThread, stall_timeout: float) -> None:
        self._span = span
        self._handler = handler
        self._compute = compute
        self._stall_timeout = stall_timeout
        self._sessions = handler.sessions
        self._queue_seconds = 0.0
        self._busy_since = math.inf
        self._worked_at = 0.0
        self._stalled = f"its worker has made no progress for {stall_timeout:g} s"

    @property
    def wait_seconds(self) -> float:
        """How long steps have lately waited for their turn, or how long the worker has been stuck."""
        stuck = time.monotonic() - self._busy_since
        return stuck if stuck > self._stall_timeout else self._queue_seconds

    async def run(self) -> None:
        ticker = asyncio.create_task(self._tick())
        try:
            await self._work()
        finally:
            ticker.cancel()

    async def _work(self) -> None:
        """Inference has priority. Training runs in the gaps, a block at a time, and gets some time even under load."""
        training_due = 0.0
        while True:
            self._handler.changed.clear()
            began = time.monotonic()
            training_job = self._handler.training.current()
            if (training_job is None or began < training_due) and (batch := self._sessions.schedule()):
                self._note_wait(next(reversed(batch)), began)
                await self._run_pass(batch)
            elif training_job is not None:
                await self._train(training_job)
                training_due = began + (time.monotonic() - began) / _TRAINING_FRACTION
            else:
                await self._handler.changed.wait()

    def _note_wait(self, job: StepJob, now: float) -> None:
        if job.length == 1:
            self._queue_seconds += _SMOOTHING * (now - job.arrived_at - self._queue_seconds)

    async def _tick(self) -> None:
        """Wakes the scheduler, and is the watchdog: clients cannot see a hung compute thread, as heartbeats go on."""
        while True:
            await asyncio.sleep(min(_RESCHEDULE_SECONDS, self._stall_timeout / 4))
            self._handler.changed.set()
            if time.monotonic() - self._busy_since > self._stall_timeout and self._handler.unavailable != self._stalled:
                logger.error("Refusing sessions, as %s", self._stalled)
                self._handler.unavailable = self._stalled
                self._handler.refuse_all(self._stalled)
            if time.monotonic() - self._worked_at > _RESCHEDULE_SECONDS:
                self._queue_seconds = 0.0

    async def _train(self, job: TrainingJob) -> None:
        """Does one piece of a training pass: first its preparation, and after that a block."""
        training = self._handler.training
        try:
            if job.digest is None:
                await self._watched(job.prepare)
                return
            training.start(job)
            if (results := await self._watched(job.advance)) is not None:
                training.finish(job, results)
        except RefusedError as refusal:
            training.refuse(job, refusal.fault, refusal.reason)
        except Exception as error:
            logger.error("A training pass failed", exc_info=error)
            training.refuse(job, Fault.FAILED, f"a pass raised {type(error).__name__}")

    async def _run_pass(self, batch: Mapping[StepJob, Segment]) -> None:
        """Runs a batch, and records its outputs. If it raises, only the job that caused that fails."""
        if len(batch) > 1 and not self._span.runners[-1].batches:
            await self._run_apart(batch)
            return
        session = next(iter(batch)).session
        try:
            await self._watched(lambda: self._forward(batch, session.blocks))
        except ForgottenError as error:
            self._sessions.refuse(session, Fault.EVICTED, str(error))
        except Exception as error:
            if len(batch) > 1:
                await self._run_apart(batch)  # a pass writes only at its own positions, so a repeat is harmless
            else:
                logger.error("A step failed, and its session was ended", exc_info=error)
                self._sessions.refuse(session, Fault.FAILED, f"a step raised {type(error).__name__}")
        else:
            for job in batch:
                self._sessions.record(job)

    def _forward(self, batch: Mapping[StepJob, Segment], blocks: Blocks) -> None:
        """The part of a pass that runs on the compute thread."""
        for job, output in zip(batch, self._span.run(list(batch.values()), blocks), strict=True):
            job.collect(output)

    async def _run_apart(self, batch: Mapping[StepJob, Segment]) -> None:
        for job, segment in batch.items():
            await self._run_pass({job: segment})

    async def _watched(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on the compute thread, under the watchdog."""
        self._busy_since = time.monotonic()
        try:
            return await self._compute.run(work)
        finally:
            self._busy_since = math.inf
            self._worked_at = time.monotonic()
            if self._handler.unavailable == self._stalled:
                self._handler.unavailable = None
