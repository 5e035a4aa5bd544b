"""One server's part in a session, as the client sees it."""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch

from tepals.client.session.replay_log import Chunk
from tepals.client.swarm.pinned_adapter import PinnedAdapter
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.frames import Frame
from tepals.core.limits import MAX_STEPS_IN_FLIGHT
from tepals.core.messages import (
    Cancel,
    Check,
    Close,
    Fault,
    Leaving,
    Missed,
    Open,
    Output,
    Park,
    Queued,
    Refusal,
    Step,
    Target,
)
from tepals.core.routing import RemoteSpan
from tepals.model.states.codec import as_dtype
from tepals.model.states.compression import expand
from tepals.model.states.inputs import is_finite
from tepals.net.dialer import ServerLink

CHECK_SECONDS = 0.5  # after this long without an answer, ask whether a forwarded step arrived


class Delivery(Enum):
    UNSENT = auto()
    FORWARDED = auto()  # the hop before is to pass it on
    MISSED = auto()  # it may not have, so the client is to carry it
    CARRIED = auto()


@dataclass
class Flight:
    """A chunk that a hop has yet to answer."""

    number: int
    delivery: Delivery = Delivery.UNSENT
    due_since: float | None = None  # when it became the oldest, with its input known
    checked: bool = False


class Answer(NamedTuple):
    chunk: Chunk
    output: torch.Tensor


class Hop:
    def __init__(self, span: RemoteSpan, whole: Blocks, link: ServerLink, wake: Callable[[], None]) -> None:
        """`whole` is the session's blocks."""
        self.span, self.peer, self._whole, self._link, self._wake = span, span.peer_id, whole, link, wake
        self.witness: Callable[[Answer | None], None] | None = None  # is shown each answer, and None at the end
        self.flights: dict[Chunk, Flight] = {}  # oldest first
        self.fault: tuple[Fault, str] | None = None
        self.queued = False  # the server has said that the oldest flight waits for pages
        self.leaving = False  # the server is draining
        self.missed = False  # the server has said that a forwarded step did not arrive
        self.exposed = False  # another server knows the key, and so can feed it
        self.answered_at = 0.0
        self._key = secrets.token_bytes(16)
        self._assigned = self._answered = self._cancelled = 0  # numbers of steps
        self._outputs = deque[tuple[int, Frame]]()  # that have come, and are yet to be taken

    def open(self, model: str, born: float, adapter: PinnedAdapter, source: bytes | None = None) -> None:
        """There is no reply to wait for: steps may follow at once."""
        digest = adapter.offer(self._link, self._key, self.span.blocks)
        self._link.listeners[self._key] = self
        self._link.send(Open(self._key, model, self.span.start, self.span.end, born, digest, source))
        if self._link.ended is not None:
            self.on_end()

    def fork(self, model: str, born: float, adapter: PinnedAdapter, wake: Callable[[], None]) -> "Hop":
        """A new hop that starts with the cache of this one, which is parked."""
        hop = Hop(self.span, self._whole, self._link, wake)
        hop.exposed = self.exposed
        hop.open(model, born, adapter, self._key)
        return hop

    def park(self) -> None:
        """It goes on listening, to hear when the server lets the pages go."""
        self._link.send(Park(self._key))
        self._wake = lambda: None
        self._dismiss_witness()

    def cancel(self) -> None:
        """Gives up all its flights."""
        if self.flights:
            self.flights, self._outputs, self.queued = {}, deque(), False
            self._answered = self._cancelled = self._assigned
            self._link.send(Cancel(self._key, self._assigned))

    def close(self) -> None:
        self._dismiss_witness()
        if self._link.listeners.pop(self._key, None) is not None:
            self._link.used_at = time.monotonic()
            self._link.send(Close(self._key))

    def assign(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self.flights[chunk] = Flight(self._assigned)
            self._assigned += 1

    def own_part(self, chunk: Chunk) -> Chunk:
        """The chunk as it would be in a session on this hop's blocks alone."""
        hidden = chunk.states[self.span.start]
        inputs = chunk.inputs.for_part(self.span.blocks, self._whole, hidden)
        return Chunk(chunk.position, inputs, {self.span.start: hidden}, chunk.order, self._kept(chunk))

    def window(self) -> Iterable[tuple[Chunk, Flight]]:
        return itertools.islice(self.flights.items(), MAX_STEPS_IN_FLIGHT)

    def in_window(self, chunk: Chunk) -> bool:
        return self.flights[chunk].number < self._answered + MAX_STEPS_IN_FLIGHT

    def send(self, chunk: Chunk, onward: Sequence["Hop"], compression: str | None) -> None:
        """Sends a chunk here, to be passed from server to server through the hops `onward`."""
        for hop in onward:
            hop.flights[chunk].delivery, hop.exposed = Delivery.FORWARDED, True
        self.flights[chunk].delivery = Delivery.CARRIED
        targets = tuple(Target(hop.peer, hop._key, hop.flights[chunk].number) for hop in onward)
        inputs, last = (
            chunk.inputs.for_part(self.span.blocks, self._whole, chunk.states[self.span.start]),
            [self, *onward][-1],
        )
        step = Step(self._key, self.flights[chunk].number, chunk.position, chunk.order, targets, last._kept(chunk))
        self._link.send(step, inputs.encode(compression))

    def stop_expecting(self) -> None:
        """The client will carry what was to be forwarded. A server drops a step that reaches it twice."""
        for _, flight in self.window():
            if flight.delivery is Delivery.FORWARDED:
                flight.delivery = Delivery.MISSED

    def watch(self, now: float, request_timeout: float) -> None:
        """Keeps time on the oldest flight."""
        self._take_outputs()
        chunk, flight = next(iter(self.flights.items()), (None, None))
        if chunk is None or flight is None or flight.delivery is Delivery.UNSENT or self.span.start not in chunk.states:
            return
        if flight.due_since is None:
            flight.due_since = now
        elif now - flight.due_since > request_timeout:
            self.fail(
                Fault.BUSY if self.queued else Fault.FAILED,
                f"it held a step for {request_timeout:g} s (see request_timeout)",
            )
        elif now - flight.due_since >= CHECK_SECONDS and flight.delivery is Delivery.FORWARDED and not flight.checked:
            flight.checked = True
            self._link.send(Check(self._key, flight.number))

    def fail(self, fault: Fault, reason: str) -> None:
        self.fault = self.fault or (fault, reason)
        self.close()
        self._wake()

    def on_end(self) -> None:
        self.fail(*self._link.loss())

    def on_frame(self, frame: Frame) -> None:
        match frame.message:
            case Output(number=number) | Missed(number=number) if number < self._cancelled:
                return
            case Output(number=number):
                self._outputs.append((number, frame))
                self._take_outputs()
            case Refusal() as refusal:
                self.fail(*self._link.loss(refusal))
            case Queued():
                self.queued = True
            case Leaving():
                self.leaving = True
            case Missed():
                self.missed = True
        self._wake()

    def _kept(self, chunk: Chunk) -> int | None:
        return chunk.keep if self.span.end == self._whole.end else None

    def _dismiss_witness(self) -> None:
        if (witness := self.witness) is not None:
            self.witness = None
            witness(None)

    def _take_outputs(self) -> None:
        """One may overtake that of the hop before. An audit needs that as the input, so it waits."""
        while self._outputs and not self.fault:
            is_asked = len(self._outputs) <= len(self.flights)
            if self.witness is not None and is_asked and self.span.start not in next(iter(self.flights)).states:
                return
            self._on_output(*self._outputs.popleft())

    def _on_output(self, number: int, frame: Frame) -> None:
        if (chunk := next(iter(self.flights), None)) is None or number != self._answered:
            self.fail(Fault.FAILED, "it sent an output that nobody asked for")
            return
        (rows, length, width), keep = chunk.inputs.hidden.shape, self._kept(chunk)
        try:
            hidden = expand(frame.tensors)
        except InvalidRequestError:
            hidden = torch.empty(0)
        fits = (
            hidden.shape == (rows, length if keep is None else min(keep, length), width) and hidden.is_floating_point()
        )
        if not fits or not is_finite(hidden := as_dtype(hidden, chunk.inputs.hidden.dtype)):
            self.fail(Fault.FAILED, "it sent an output that is misshapen or not finite")
            return
        if self.witness is not None:
            self.witness(Answer(chunk, hidden))
        # In a replay the next hop has already been fed the earlier answer, so that one stays in the log.
        chunk.states.setdefault(self.span.end, hidden)
        del self.flights[chunk]
        self._answered += 1
        self.answered_at, self.queued = time.monotonic(), False
