"""Training passes that wait for the worker. One runs at a time, so memory does not grow with their number."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from tepals.core import limits
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.frames import RawTensor
from tepals.core.messages import Fault, Output, Pass, Refusal, RefusedError
from tepals.model import training
from tepals.model.codec import decode, encode
from tepals.model.inputs import Inputs, is_finite
from tepals.model.lora import Lora
from tepals.model.sizing import TrainingSize, room_on, training_reserve
from tepals.model.span import Span
from tepals.net.link import Link
from tepals.server.backlog import Backlog
from tepals.server.config import ServerConfig


@dataclass(eq=False)
class Waiting:
    link: Link
    key: bytes
    work: training.Work
    tokens: int
    nbytes: int


class Passes:
    def __init__(self, backlog: Backlog, changed: asyncio.Event, rules: ServerConfig) -> None:
        self._backlog, self._changed, self._rules = backlog, changed, rules
        self._lines: dict[str, deque[Waiting]] = {}  # by peer; they take turns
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
        graphs, lora = self._graphs(inputs, blocks), lora and replace(lora, dropout=request.dropout, seed=request.seed)
        if "gradient" in tensors:
            gradient = decode(tensors["gradient"])
            if gradient.shape != inputs.hidden.shape or not gradient.is_floating_point() or not is_finite(gradient):
                raise InvalidRequestError(f"The gradient must be finite floats of shape {list(inputs.hidden.shape)}")
            work = training.backward(self._span, inputs, gradient, lora, blocks, learns=learns, graphs=graphs)
        else:
            work = training.forward(self._span, inputs, lora, blocks)
        self._backlog.add(link.peer, nbytes := sum(len(tensor.data) for tensor in tensors.values()))
        waiting = Waiting(link, request.session, work, inputs.rows * inputs.length, nbytes)
        self._lines.setdefault(link.peer, deque()).append(waiting)
        self._changed.set()

    def current(self) -> Waiting | None:
        return next((line[0] for line in self._lines.values()), None)

    def finish(self, waiting: Waiting, results: Mapping[str, torch.Tensor]) -> None:
        if not all(map(is_finite, results.values())):
            self.refuse(waiting, Fault.OVERFLOW, f"a pass overflowed, on its way as {results['hidden'].dtype}")
        elif self._remove(waiting):
            self.tokens_served += waiting.tokens
            waiting.link.send(Output(waiting.key, 0), {name: encode(tensor) for name, tensor in results.items()})

    def refuse(self, waiting: Waiting, fault: Fault, reason: str) -> None:
        if self._remove(waiting):
            waiting.link.send(Refusal(waiting.key, fault, reason))

    def refuse_all(self, fault: Fault, reason: str) -> None:
        for waiting in [waiting for line in self._lines.values() for waiting in line]:
            self.refuse(waiting, fault, reason)

    def drop(self, link: Link, key: bytes | None = None) -> None:
        """Forgets one of a link's passes, or all of them."""
        for waiting in list(self._lines.get(link.peer, ())):
            if waiting.link is link and key in (None, waiting.key):
                self._remove(waiting)

    def _graphs(self, inputs: Inputs, blocks: Blocks) -> int:
        """More than the reserve is taken only for a pass that needs it, and never under a cap."""
        shape = inputs.rows, inputs.length, len(blocks)
        if graphs := self._size.graphs_in(self._reserve, *shape):
            return graphs
        room = self._reserve if self._rules.max_memory else room_on(self._span.settings.devices[0], None)
        if self._size.least(*shape) > room:
            raise InvalidRequestError(
                f"Training on {inputs.rows} row(s) of {inputs.length} tokens takes {self._size.least(*shape) >> 20} "
                f"MiB, and this server has {room >> 20}. Use shorter rows, or torch.no_grad() if this is not training"
            )
        return 1

    def _remove(self, waiting: Waiting) -> bool:
        if waiting not in (line := self._lines.get(peer := waiting.link.peer, deque())):
            return False
        if waiting is line[0]:
            self._lines[peer] = self._lines.pop(peer)  # to the back
        line.remove(waiting)
        if not line:
            del self._lines[peer]
        self._backlog.remove(peer, waiting.nbytes)
        return True
