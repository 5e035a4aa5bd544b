"""One server's part in a session, as the client sees it."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tepals.client.adapters import Chosen
from tepals.client.history import Chunk
from tepals.core.blocks import Blocks
from tepals.core.frames import Frame
from tepals.core.limits import STEP_WINDOW
from tepals.core.messages import Check, Close, Fault, Leaving, Missed, Open, Output, Queued, Refusal, Step, Target
from tepals.core.routing import RemoteSpan
from tepals.model.codec import decode
from tepals.model.inputs import is_finite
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


class Hop:
    def __init__(self, span: RemoteSpan, link: ServerLink, wake: Callable[[], None]) -> None:
        self.span, self.peer, self._link, self._wake = span, span.peer_id, link, wake
        self.flights: dict[Chunk, Flight] = {}  # oldest first
        self.fault: tuple[Fault, str] | None = None
        self.queued = False  # the server has said that the oldest flight waits for pages
        self.leaving = False  # the server is draining
        self.missed = False  # the server has said that a forwarded step did not arrive
        self.exposed = False  # another server knows the key, and so can feed it
        self.answered_at = 0.0
        self._key = secrets.token_bytes(16)
        self._numbers = itertools.count()
        self._answered = 0

    def open(self, model: str, born: float, adapter: Chosen) -> None:
        """There is no reply to wait for: steps may follow at once."""
        digest = adapter.offer(self._link, self._key, self.span.blocks)
        self._link.listeners[self._key] = self
        self._link.send(Open(self._key, model, self.span.start, self.span.end, born, digest))
        if self._link.ended is not None:
            self.on_end()

    def close(self) -> None:
        if self._link.listeners.pop(self._key, None) is not None:
            self._link.used_at = time.monotonic()
            self._link.send(Close(self._key))

    def assign(self, chunks: Iterable[Chunk]) -> None:
        self.flights |= {chunk: Flight(next(self._numbers)) for chunk in chunks}

    def window(self) -> Iterable[tuple[Chunk, Flight]]:
        return itertools.islice(self.flights.items(), STEP_WINDOW)

    def in_window(self, chunk: Chunk) -> bool:
        return self.flights[chunk].number < self._answered + STEP_WINDOW

    def send(self, chunk: Chunk, whole: Blocks, onward: Sequence["Hop"]) -> None:
        """Sends a chunk here, to be passed from server to server through the hops `onward`."""
        for hop in onward:
            hop.flights[chunk].delivery, hop.exposed = Delivery.FORWARDED, True
        self.flights[chunk].delivery = Delivery.CARRIED
        targets = tuple(Target(hop.peer, hop._key, hop.flights[chunk].number) for hop in onward)
        inputs = chunk.inputs.for_part(self.span.blocks, whole, chunk.states[self.span.start])
        self._link.send(
            Step(self._key, self.flights[chunk].number, chunk.position, chunk.order, targets), inputs.encode()
        )

    def stop_expecting(self) -> None:
        """The client will carry what was to be forwarded. A server drops a step that reaches it twice."""
        for _, flight in self.window():
            if flight.delivery is Delivery.FORWARDED:
                flight.delivery = Delivery.MISSED

    def watch(self, now: float, request_timeout: float) -> None:
        """Keeps time on the oldest flight."""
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
            case Output(number=number):
                self._on_output(number, frame)
            case Refusal() as refusal:
                self.fail(*self._link.loss(refusal))
            case Queued():
                self.queued = True
            case Leaving():
                self.leaving = True
            case Missed():
                self.missed = True
        self._wake()

    def _on_output(self, number: int, frame: Frame) -> None:
        chunk, raw = next(iter(self.flights), None), frame.tensors.get("hidden")
        if chunk is None or number != self._answered or raw is None:
            self.fail(Fault.FAILED, "it sent an output that nobody asked for")
            return
        hidden, sent = decode(raw), chunk.inputs.hidden
        if hidden.shape != sent.shape or hidden.dtype != sent.dtype or not is_finite(hidden):
            self.fail(Fault.FAILED, "it sent an output that is misshapen or not finite")
            return
        # In a replay the next hop has already been fed the earlier answer, so that one stays in the log.
        chunk.states.setdefault(self.span.end, hidden)
        del self.flights[chunk]
        self._answered += 1
        self.answered_at, self.queued = time.monotonic(), False
