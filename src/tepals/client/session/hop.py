"""A hop: one server's part in a session, as the client tracks it. This is a state machine, with no I/O and no clock.

Theory
------
A hop's KV cache is a function of the chunks that it was fed, in order. So the client gives each hop a queue of chunks
to compute, and numbers them; the server runs them in that order however they reach it, and drops one that it has seen.
A hop that replaces a lost one simply starts with the whole replay log in its queue. Recovery needs no other code.

A chunk reaches a hop in one of two ways. The client *carries* it, or the server before *forwards* it, which saves a
trip. Forwarding is best effort. Every server also sends its output to the client, which can therefore carry any chunk
that it has doubts about.

The hop is in one `HopState`, which the messages of the protocol change:

    OPEN ⇄ QUEUED         Queued, and back with the next Output or Cancel
    OPEN, QUEUED → PARKED       Park
    those three  → DRAINING     Leaving
    any          → LOST         a Refusal, a dead link, a bad Output, a time-out, or the client's choice

Each chunk in its queue is in one `Delivery` state:

    UNSENT → CARRIED
    UNSENT → FORWARDED → CHECKED → MISSED → TO_CARRY → CARRIED      FORWARDED and CHECKED may skip to TO_CARRY

Invariants
----------
1. The chunks in `pending` have consecutive numbers, and are answered in that order.
2. Only the first `MAX_STEPS_IN_FLIGHT` of them have been sent, so a server's backlog is bounded.
3. An output is taken only once the chunk's input is known, though it may have overtaken that. So each state in the log
   has the state that it was computed from, which an audit needs.
4. A state that is in the log never changes, since the next hop may have been fed it. A replay's output is dropped.
5. LOST is final. What a lost hop sent, and was not yet taken, is never used.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto

import torch

from tepals.client.session.replay_log import Chunk
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.frames import Frame
from tepals.core.limits import MAX_STEPS_IN_FLIGHT
from tepals.core.messages import Cancel, Check, Fault, Leaving, Message, Missed, Output, Park, Queued, Step, Target
from tepals.core.routing import RemoteSpan
from tepals.model.states.codec import as_dtype
from tepals.model.states.compression import expand
from tepals.model.states.inputs import is_finite

CHECK_SECONDS = 0.5  # after this long without an answer, ask whether a forwarded chunk arrived


class HopState(Enum):
    OPEN = auto()
    QUEUED = auto()  # its oldest chunk waits for room in the server's KV cache
    DRAINING = auto()  # it still works, but its server is about to stop or move
    PARKED = auto()  # its session has ended, and its cache is kept for the prefix cache
    LOST = auto()


class Delivery(Enum):
    UNSENT = auto()
    FORWARDED = auto()  # the hop before is to pass it on
    CHECKED = auto()  # it is late, and the server has been asked whether it arrived
    MISSED = auto()  # the server says that it did not
    TO_CARRY = auto()  # it may or may not arrive, so the client will send it to this hop alone
    CARRIED = auto()


# A message that is not listed for a state leaves it as it is.
_TRANSITIONS: dict[tuple[HopState, type[Message]], HopState] = {
    (HopState.OPEN, Queued): HopState.QUEUED,
    (HopState.OPEN, Park): HopState.PARKED,
    (HopState.OPEN, Leaving): HopState.DRAINING,
    (HopState.QUEUED, Output): HopState.OPEN,
    (HopState.QUEUED, Cancel): HopState.OPEN,
    (HopState.QUEUED, Park): HopState.PARKED,
    (HopState.QUEUED, Leaving): HopState.DRAINING,
    (HopState.PARKED, Leaving): HopState.DRAINING,
}
_EXPECTED = (Delivery.FORWARDED, Delivery.CHECKED, Delivery.MISSED)
_UNDER_WAY = (Delivery.FORWARDED, Delivery.CHECKED, Delivery.CARRIED)


class Hop:
    """The methods that return a frame leave it to the caller to send that to the hop's server."""

    def __init__(self, span: RemoteSpan, session_blocks: Blocks, key: bytes, key_is_shared: bool = False) -> None:
        self.span = span
        self.key = key  # whoever knows it can feed the hop
        self.key_is_shared = key_is_shared  # with a server that was to forward to it
        self.state = HopState.OPEN
        self.loss = Fault.FAILED, ""  # why it is LOST, once it is
        self.pending: dict[Chunk, Delivery] = {}  # oldest first
        self.answered_at = 0.0  # when it last sent a usable output
        self._session_blocks = session_blocks
        self._oldest_number = 0
        self._cancelled_before = 0  # answers to earlier numbers may still come, and are ignored
        self._outputs = deque[torch.Tensor]()  # of the oldest pending chunks, not yet taken
        self._due_since: float | None = None  # when the oldest chunk was first under way with its input known

    def assign(self, chunks: Iterable[Chunk]) -> None:
        self.pending |= dict.fromkeys(chunks, Delivery.UNSENT)

    def sendable(self) -> list[Chunk]:
        """The chunks that flow control lets the server have now, whether or not they have been sent."""
        return list(itertools.islice(self.pending, MAX_STEPS_IN_FLIGHT))

    def send(self, chunk: Chunk, onward: Sequence["Hop"], compression: str | None) -> Frame:
        """Carries a chunk to this hop, to be forwarded from server to server through the hops `onward`."""
        self.pending[chunk] = Delivery.CARRIED
        targets = tuple(hop._expect(chunk) for hop in onward)
        keep = [self, *onward][-1]._kept(chunk)
        step = Step(self.key, self._number(chunk), chunk.position, chunk.order, targets, keep)
        return Frame(step, self.own_part(chunk).inputs.encode(compression))

    def stop_expecting(self) -> None:
        """Gives up on all forwarding to this hop, after trouble at it or before it."""
        for chunk in self.sendable():
            if self.pending[chunk] in _EXPECTED:
                self.pending[chunk] = Delivery.TO_CARRY

    def receive(self, frame: Frame, now: float) -> None:
        match frame.message:
            case Output(number=number) if number < self._cancelled_before:
                return
            case Output(number=number):
                self._receive_output(number, frame, now)
            case Missed(number=number) if number == self._oldest_number and self.pending:
                if self.pending[oldest := next(iter(self.pending))] is Delivery.CHECKED:
                    self.pending[oldest] = Delivery.MISSED
            case Queued() | Leaving():
                pass
            case _:
                return
        self._change_state(frame.message)

    def take_outputs(self) -> Iterator[tuple[Chunk, torch.Tensor]]:
        """Records, in their chunks, the outputs that have come and whose inputs are known."""
        while self._outputs and self.span.start in (chunk := next(iter(self.pending))).states:
            output = self._outputs.popleft()
            chunk.states.setdefault(self.span.end, output)
            del self.pending[chunk]
            self._oldest_number += 1
            self._due_since = None
            yield chunk, output

    def watch(self, now: float, request_timeout: float) -> Frame | None:
        """Times the oldest chunk. Asks after it if it was forwarded and is late, and gives up on the hop in the end."""
        oldest, delivery = next(iter(self.pending.items()), (None, None))
        if oldest is None or delivery not in _UNDER_WAY or self.span.start not in oldest.states:
            self._due_since = None
        elif self._due_since is None:
            self._due_since = now
        elif now - self._due_since > request_timeout:
            fault = Fault.BUSY if self.state is HopState.QUEUED else Fault.FAILED
            self.lose(fault, f"it held a step for {request_timeout:g} s (see request_timeout)")
        elif now - self._due_since >= CHECK_SECONDS and delivery is Delivery.FORWARDED:
            self.pending[oldest] = Delivery.CHECKED
            return Frame(Check(self.key, self._oldest_number))
        return None

    def cancel(self) -> Frame:
        """Gives up all pending chunks."""
        self._oldest_number = self._cancelled_before = self._oldest_number + len(self.pending)
        self.pending.clear()
        self._outputs.clear()
        self._due_since = None
        self._change_state(cancel := Cancel(self.key, self._cancelled_before))
        return Frame(cancel)

    def park(self) -> Frame:
        self._change_state(park := Park(self.key))
        return Frame(park)

    def lose(self, fault: Fault, reason: str) -> None:
        if self.state is not HopState.LOST:
            self.state = HopState.LOST
            self.loss = fault, reason
            self._outputs.clear()

    def own_part(self, chunk: Chunk) -> Chunk:
        """The chunk as it would be in a session on this hop's blocks alone."""
        hidden = chunk.states[self.span.start]
        inputs = chunk.inputs.for_part(self.span.blocks, self._session_blocks, hidden)
        return Chunk(chunk.position, inputs, {self.span.start: hidden}, chunk.order, self._kept(chunk))

    def _change_state(self, message: Message) -> None:
        self.state = _TRANSITIONS.get((self.state, type(message)), self.state)

    def _number(self, chunk: Chunk) -> int:
        return self._oldest_number + self.sendable().index(chunk)

    def _kept(self, chunk: Chunk) -> int | None:
        """Only the session's last hop may leave positions out, as the others' outputs are the next one's inputs."""
        return chunk.keep if self.span.end == self._session_blocks.end else None

    def _expect(self, chunk: Chunk) -> Target:
        self.pending[chunk] = Delivery.FORWARDED
        self.key_is_shared = True
        return Target(self.span.peer_id, self.key, self._number(chunk))

    def _receive_output(self, number: int, frame: Frame, now: float) -> None:
        chunk = next(itertools.islice(self.pending, len(self._outputs), None), None)
        if not chunk or self.pending[chunk] is Delivery.UNSENT or number != self._oldest_number + len(self._outputs):
            self.lose(Fault.FAILED, "it sent an output that nobody asked for")
        elif (output := _checked_output(frame, chunk.inputs.hidden, self._kept(chunk))) is None:
            self.lose(Fault.FAILED, "it sent an output that is misshapen or not finite")
        elif self.state is not HopState.LOST:
            self._outputs.append(output)
            self.answered_at = now


def _checked_output(frame: Frame, like: torch.Tensor, keep: int | None) -> torch.Tensor | None:
    """The frame's hidden states in the dtype of `like`, if they are finite and have its last `keep` positions."""
    try:
        hidden = expand(frame.tensors)
    except InvalidRequestError:
        return None
    rows, length, width = like.shape
    if hidden.shape != (rows, length if keep is None else min(keep, length), width) or not hidden.is_floating_point():
        return None
    return hidden if is_finite(hidden := as_dtype(hidden, like.dtype)) else None
