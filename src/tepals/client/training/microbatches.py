"""Pipeline-parallel training: sends a batch forward and back through the swarm, as micro-batches that overlap.

Servers need keep nothing between the two. The client keeps what entered each span, so a loss costs only one span.
"""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from tepals.client.config import ClientConfig
from tepals.client.swarm.off_loop import off_loop
from tepals.client.swarm.pinned_adapter import PinnedAdapter
from tepals.client.swarm.planner import Planner
from tepals.client.swarm.servers import Servers
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.frames import Frame
from tepals.core.limits import MAX_PAYLOAD_BYTES, MAX_ROWS
from tepals.core.messages import Close, Fault, Output, Pass, Refusal, RefusedError
from tepals.core.retry import Attempts
from tepals.core.routing import RemoteSpan
from tepals.core.tensors import RawTensor
from tepals.model.states.codec import decode, encode
from tepals.model.states.inputs import Inputs, is_finite
from tepals.net.dialer import ServerLink

Result = TypeVar("Result")
Tensors = dict[str, torch.Tensor]

_MAX_IN_FLIGHT = 32  # micro-batches
_MAX_PER_SERVER = 3  # one that runs, and two that hide the trips. More would only wait in its memory


class _Stage(NamedTuple):
    """One span that a micro-batch has gone through."""

    span: RemoteSpan
    hidden: torch.Tensor  # what entered it


@dataclass(eq=False)
class MicroBatch:
    rows: torch.Tensor  # of the batch
    inputs: Inputs
    seed: int
    stages: list[_Stage] = field(default_factory=list)


class Gradients(NamedTuple):
    """The sums that each micro-batch adds its gradients to. None means that the gradient is not wanted."""

    hidden: torch.Tensor
    prompts: torch.Tensor | None
    adapter: torch.Tensor | None


def micro_batches(inputs: Inputs, tokens: int, seed: int) -> list[MicroBatch]:
    row_bytes = inputs.select(torch.arange(1)).nbytes + inputs.hidden[0].nbytes
    if row_bytes > MAX_PAYLOAD_BYTES:
        raise InvalidRequestError(
            f"A row and its gradient take {row_bytes >> 20} MiB, and the limit is {MAX_PAYLOAD_BYTES >> 20}. Use "
            "shorter rows or a 16-bit torch_dtype, or torch.no_grad() if this is not training"
        )
    size = max(1, min(tokens // inputs.length, MAX_PAYLOAD_BYTES // row_bytes, MAX_ROWS))
    parts = torch.arange(inputs.rows).split(size)
    return [MicroBatch(rows, inputs.select(rows), seed + int(rows[0])) for rows in parts]


class MicroBatcher:
    """Runs the micro-batches of one forward or one backward, on the client's event loop."""

    def __init__(
        self, servers: Servers, settings: ClientConfig, blocks: Blocks, adapter: PinnedAdapter, dropout: float
    ) -> None:
        self._servers = servers
        self._settings = settings
        self._blocks = blocks
        self._adapter = adapter
        self._dropout = dropout
        self._unfit: dict[str, Fault] = {}
        self._room = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_MAX_PER_SERVER))

    async def forward(self, batches: Iterable[MicroBatch]) -> list[torch.Tensor]:
        async def run(batch: MicroBatch) -> torch.Tensor:
            batch.stages, hidden = await self._forward_through(
                batch, self._blocks, batch.inputs.hidden, self._planner(batch)
            )
            return hidden

        return await _together(map(run, batches))

    async def backward(self, batches: Iterable[MicroBatch], gradient: torch.Tensor, sums: Gradients) -> None:
        """Adds the gradients to `sums`. The last batches go first, as servers may have kept their activations."""
        await _together(self._backward(batch, gradient[batch.rows], sums) for batch in reversed(list(batches)))

    def _planner(self, batch: MicroBatch) -> Planner:
        attempts = Attempts(self._settings, time.monotonic())
        length = batch.inputs.length
        return Planner(
            self._servers, self._settings, attempts, 0, length, self._unfit, adapter=self._adapter, training=True
        )

    async def _forward_through(
        self, batch: MicroBatch, blocks: Blocks, hidden: torch.Tensor, planner: Planner
    ) -> tuple[list[_Stage], torch.Tensor]:
        stages = list[_Stage]()
        while (start := stages[-1].span.end if stages else blocks.start) < blocks.end:
            span, link = await planner.next_span(Blocks(start, blocks.end))
            if results := await self._ask(batch, stage := _Stage(span, hidden), link, None, planner):
                stages, hidden = [*stages, stage], results["hidden"]
        return stages, hidden

    async def _backward(self, batch: MicroBatch, gradient: torch.Tensor, sums: Gradients) -> None:
        stages, planner = list(batch.stages), self._planner(batch)
        while stages:
            stage = stages.pop()
            span, link = await planner.next_span(stage.span.blocks, stage.span.peer_id)
            if span.end < stage.span.end:  # it takes several servers now, and the states between them are not known
                first, hidden = await self._forward_through(batch, span.blocks, stage.hidden, planner)
                stages += [*first, _Stage(replace(stage.span, start=span.end), hidden)]
            elif results := await self._ask(batch, _Stage(span, stage.hidden), link, gradient, planner):
                gradient = results["hidden"]
                self._add(results, batch, span.blocks, sums)
            else:
                stages.append(stage)
        sums.hidden[batch.rows] = gradient

    def _add(self, results: Tensors, batch: MicroBatch, part: Blocks, sums: Gradients) -> None:
        if sums.prompts is not None:
            own = sums.prompts[part.start - self._blocks.start : part.end - self._blocks.start]
            own[:, batch.rows if own.shape[1] > 1 else slice(None)] += results["prompts"]
        if sums.adapter is not None and self._adapter.lora is not None and "adapter" in results:
            sums.adapter[self._adapter.lora.place_of(part)] += results["adapter"]

    async def _ask(
        self, batch: MicroBatch, stage: _Stage, link: ServerLink, gradient: torch.Tensor | None, planner: Planner
    ) -> Tensors | None:
        """Runs one span forward, or with a `gradient` backward. Returns None if the server was lost."""
        span, lora = stage.span, self._adapter.lora
        inputs = batch.inputs.for_part(span.blocks, self._blocks, stage.hidden)
        like = {"hidden": inputs.hidden}
        if gradient is not None:
            like |= {} if inputs.prompts is None else {"prompts": inputs.prompts}
            like |= {"adapter": part.weights} if lora and (part := lora.within(span.blocks)) else {}
        try:
            async with self._room[span.peer_id]:
                tensors = await off_loop(partial(_encoded, inputs, gradient))
                digest = await self._adapter.offer(link, key := secrets.token_bytes(16), span.blocks)
                request = Pass(key, self._servers.model, span.start, span.end, digest, self._dropout, batch.seed)
                results = await ask(link, Frame(request, tensors), like, self._settings.request_timeout)
        except RefusedError as refusal:
            planner.blame(span, refusal.fault, refusal.reason)
            return None
        self._servers.reputation.note_success(span.peer_id)
        planner.attempts.starved_since = None
        return results


def _encoded(inputs: Inputs, gradient: torch.Tensor | None) -> dict[str, RawTensor]:
    return inputs.encode() | ({} if gradient is None else {"gradient": encode(gradient)})


class _Answer:
    """Listens on a link for the reply to one request."""

    def __init__(self) -> None:
        self.frame = asyncio.get_running_loop().create_future()

    def on_frame(self, frame: Frame) -> None:
        if isinstance(frame.message, Output | Refusal) and not self.frame.done():
            self.frame.set_result(frame)

    def on_end(self) -> None:
        if not self.frame.done():
            self.frame.set_result(None)


async def ask(link: ServerLink, request: Frame, like: Mapping[str, torch.Tensor], timeout: float) -> Tensors:
    """Sends a `Pass`, and returns tensors that are finite and shaped `like` those. Anything else is a refusal."""
    assert isinstance(request.message, Pass)
    key, answer, frame = request.message.session, _Answer(), None
    link.listeners[key] = answer
    try:
        link.send(*request)
        if link.ended is None:
            async with asyncio.timeout(timeout):
                frame = await answer.frame
    except TimeoutError:
        raise RefusedError(Fault.FAILED, f"it held a pass for {timeout:g} s (see request_timeout)") from None
    finally:
        del link.listeners[key]
        if frame is None:
            link.send(Close(key))
    if frame is None or isinstance(frame.message, Refusal):
        raise RefusedError(*link.loss(frame and frame.message))
    results = {name: decode(frame.tensors[name]) for name in like if name in frame.tensors}
    for name, model in like.items():
        result = results.get(name)
        if result is None or (result.shape, result.dtype) != (model.shape, model.dtype) or not is_finite(result):
            raise RefusedError(Fault.FAILED, "it sent an output that is misshapen or not finite")
    return results


async def _together(jobs: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Runs the jobs, a bounded number at a time, and returns their results in order. An error cancels the rest."""
    queue, results = enumerate(jobs), dict[int, Result]()

    async def work() -> None:
        for nth, job in queue:
            results[nth] = await job

    workers = [asyncio.create_task(work()) for _ in range(_MAX_IN_FLIGHT)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[nth] for nth in sorted(results)]
