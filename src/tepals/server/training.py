"""Training passes that wait for the worker. One runs at a time, so memory does not grow with their number.

A backward pass brings all that it needs. But if the room allows, the activations of a few forward passes are kept, and
spare it a third of its work.
"""

import asyncio
import hashlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from tepals.core import limits
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.frames import RawTensor
from tepals.core.messages import Fault, Output, Pass, Refusal, RefusedError
from tepals.model.lora.lora import Lora
from tepals.model.runners.backward import TrainingPass, Work
from tepals.model.sizing import TrainingSize, room_on, training_reserve
from tepals.model.span import Span
from tepals.model.states.codec import decode, encode
from tepals.model.states.inputs import Inputs, is_finite
from tepals.net.link import Link
from tepals.server.backlog import Backlog
from tepals.server.config import ServerConfig

_MOST_KEPT = 4


@dataclass(eq=False)
class TrainingJob:
    link: Link
    key: bytes
    training_pass: TrainingPass
    gradient: torch.Tensor | None
    content: bytes  # a hash of all that decides its activations
    nbytes: int
    lent: Lora | None  # while this is held, it counts towards the room for adapters
    work: Work | None = None  # once it has begun
    graph_bytes: int = 0  # of the activations that it is to keep


class TrainingQueue:
    def __init__(self, backlog: Backlog, changed: asyncio.Event, rules: ServerConfig) -> None:
        self._backlog, self._changed, self._rules = backlog, changed, rules
        self._lines: dict[str, deque[TrainingJob]] = {}  # by peer; they take turns
        self._kept: list[TrainingJob] = []  # forward passes that are done, oldest first
        self.tokens_served = 0

    def admit(self, span: Span) -> None:
        self._span, self._size, self._reserve = span, TrainingSize.of(span.config), training_reserve(span.config)

    def submit(
        self, link: Link, request: Pass, tensors: Mapping[str, RawTensor], lora: Lora | None, learns: bool
    ) -> None:
        if len(self._lines.get(link.peer, ())) >= limits.MAX_PASSES_PER_PEER:
            raise RefusedError(Fault.BUSY, f"a peer may have {limits.MAX_PASSES_PER_PEER} passes waiting")
        blocks, inputs = Blocks(request.start, request.end), Inputs.decode(tensors)
        inputs.check(self._span.config, blocks, 0)
        if not 0 < inputs.length <= (self._rules.inference_max_length or inputs.length):
            raise InvalidRequestError(f"This server takes no sequence of {inputs.length} tokens")
        self._check_room(inputs, blocks)
        gradient, seeded = None, lora and replace(lora, dropout=request.dropout, seed=request.seed)
        if "gradient" in tensors:
            gradient = decode(tensors["gradient"])
            if gradient.shape != inputs.hidden.shape or not gradient.is_floating_point() or not is_finite(gradient):
                raise InvalidRequestError(f"The gradient must be finite floats of shape {list(inputs.hidden.shape)}")
        self._backlog.add(link.peer, nbytes := sum(len(tensor.data) for tensor in tensors.values()))
        training_pass = TrainingPass(self._span, inputs, seeded, blocks, learns)
        job = TrainingJob(link, request.session, training_pass, gradient, _content(request, tensors), nbytes, lora)
        self._lines.setdefault(link.peer, deque()).append(job)
        self._changed.set()

    def current(self) -> TrainingJob | None:
        return next((line[0] for line in self._lines.values()), None)

    def work_of(self, job: TrainingJob) -> Work:
        job.work = job.work or self._begin(job)
        return job.work

    def finish(self, job: TrainingJob, results: Mapping[str, torch.Tensor]) -> None:
        if not all(map(is_finite, results.values())):
            self.refuse(job, Fault.OVERFLOW, f"a pass overflowed, on its way as {results['hidden'].dtype}")
        elif self._remove(job):
            self.tokens_served += job.training_pass.inputs.rows * job.training_pass.inputs.length
            if job.graph_bytes:
                self._kept.append(job)
            job.link.send(Output(job.key, 0), {name: encode(tensor) for name, tensor in results.items()})

    def refuse(self, job: TrainingJob, fault: Fault, reason: str) -> None:
        if self._remove(job):
            job.link.send(Refusal(job.key, fault, reason))

    def forget_kept(self) -> None:
        self._kept.clear()

    def refuse_all(self, fault: Fault, reason: str) -> None:
        self.forget_kept()
        for job in [job for line in self._lines.values() for job in line]:
            self.refuse(job, fault, reason)

    def drop(self, link: Link, key: bytes | None = None) -> None:
        """Forgets one of a link's passes, or all of them."""
        if key is None:
            self._kept = [kept for kept in self._kept if kept.link is not link]
        for job in list(self._lines.get(link.peer, ())):
            if job.link is link and key in (None, job.key):
                self._remove(job)

    def _begin(self, job: TrainingJob) -> Work:
        training_pass, gradient = job.training_pass, job.gradient
        shape = training_pass.inputs.rows, training_pass.inputs.length, len(training_pass.blocks)
        for kept in self._kept:
            if gradient is not None and (kept.link, kept.content) == (job.link, job.content):
                self._kept.remove(kept)
                return kept.training_pass.backward(gradient, 0)
        del self._kept[: max(0, len(self._kept) + (gradient is None) - _MOST_KEPT)]
        while self._kept and self._size.graphs_in(self._room(), *shape) < shape[2]:
            del self._kept[0]
        graphs = min(self._size.graphs_in(self._room(), *shape), shape[2])
        if gradient is not None:
            return training_pass.backward(gradient, max(1, graphs))
        graphs = graphs if graphs == shape[2] else 0
        job.graph_bytes = graphs * self._size.graph(*shape[:2])
        return training_pass.forward(graphs)

    def _room(self) -> int:
        return self._reserve - sum(kept.graph_bytes for kept in self._kept)

    def _check_room(self, inputs: Inputs, blocks: Blocks) -> None:
        """More than the reserve is taken only for a pass that needs it, and never under a cap."""
        shape = inputs.rows, inputs.length, len(blocks)
        if self._size.least(*shape) <= self._reserve:
            return
        room = self._reserve if self._rules.max_memory else room_on(self._span.settings.devices[0], None)
        if self._size.least(*shape) > room:
            raise InvalidRequestError(
                f"Training on {inputs.rows} row(s) of {inputs.length} tokens takes {self._size.least(*shape) >> 20} "
                f"MiB, and this server has {room >> 20}. Use shorter rows, or torch.no_grad() if this is not training"
            )

    def _remove(self, job: TrainingJob) -> bool:
        if job not in (line := self._lines.get(peer := job.link.peer, deque())):
            return False
        if job is line[0]:
            self._lines[peer] = self._lines.pop(peer)  # to the back
        line.remove(job)
        if not line:
            del self._lines[peer]
        self._backlog.remove(peer, job.nbytes)
        return True


def _content(request: Pass, tensors: Mapping[str, RawTensor]) -> bytes:
    content = hashlib.sha256(
        repr((request.start, request.end, request.adapter, request.dropout, request.seed)).encode()
    )
    for name in sorted(tensors.keys() - {"gradient"}):
        content.update(repr((name, *tensors[name][:2])).encode() + tensors[name].data)
    return content.digest()
