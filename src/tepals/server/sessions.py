"""A server's sessions: takes their steps into the scheduler, and sends results on their way."""

import asyncio
import math
import sys
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import PreTrainedConfig

from tepals.core import limits
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.frames import RawTensor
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
    RefusedError,
    SessionMessage,
    Step,
)
from tepals.core.scheduler import Job, Scheduler, Session, Share
from tepals.model.attention.batch import Segment
from tepals.model.lora.lora import Lora
from tepals.model.states.compression import compress, is_int8
from tepals.model.states.inputs import TOKEN_MARKS, Inputs, is_finite
from tepals.net.link import Link
from tepals.server.backlog import Backlog
from tepals.server.config import ServerConfig
from tepals.server.neighbours import Neighbours

_SWEEP_SECONDS = 0.05  # between looks for overdue sessions


@dataclass(eq=False)
class Request:
    """A step as it arrived, and its outputs so far."""

    step: Step
    inputs: Inputs
    arrived_at: float
    passed: dict[str, RawTensor]  # the tensors that go on to the next hop as they are
    compression: str | None  # the output leaves as the input came
    outputs: list[torch.Tensor] = field(default_factory=list)


@dataclass(eq=False)
class _Owner:
    link: Link
    opened_at: float
    lora: Lora | None
    padded: bool = False
    queued_bytes: int = 0
    memory: dict[str, Any] = field(default_factory=dict)


class Sessions:
    def __init__(
        self,
        scheduler: Scheduler[Request],
        config: PreTrainedConfig,
        neighbours: Neighbours,
        rules: ServerConfig,
        backlog: Backlog,
        changed: asyncio.Event,
    ) -> None:
        self.scheduler = scheduler
        self._config, self._neighbours, self._rules = config, neighbours, rules
        self._backlog, self._changed, self._swept_at = backlog, changed, 0.0
        self._owners: dict[Session[Request], _Owner] = {}
        self._by_peer = Counter[str]()
        self.tokens_served = 0
        self.max_length: int = min(config.max_position_embeddings, rules.inference_max_length or sys.maxsize)

    def open(self, link: Link, request: Open, lora: Lora | None) -> None:
        if request.session in self.scheduler.sessions:
            return
        if self._by_peer[link.peer] >= limits.MAX_SESSIONS_PER_PEER:
            self._give_up_parked(link.peer)
        blocks, source = Blocks(request.start, request.end), self.scheduler.sessions.get(request.source or b"")
        if request.source and not (
            source
            and source.parked
            and (source.peer, source.blocks, self._owners[source].lora) == (link.peer, blocks, lora)
        ):
            raise RefusedError(Fault.EVICTED, "it no longer has the prefix")
        session = self.scheduler.open(request.session, request.born, blocks, time.monotonic(), link.peer)
        self._owners[session] = _Owner(link, session.active_at, lora)
        self._by_peer[link.peer] += 1
        if source is not None:
            self.scheduler.inherit(session, source)
            self._owners[session].padded = self._owners[source].padded

    def on_message(self, link: Link, message: SessionMessage, tensors: Mapping[str, RawTensor]) -> None:
        if (session := self.scheduler.sessions.get(message.session)) is None:
            return
        if isinstance(message, Step):
            self._submit(session, message, tensors)
        elif link is not self._owners[session].link:
            return
        elif isinstance(message, Check) and not session.has_seen(message.number):
            link.send(Missed(session.key, message.number))
        elif isinstance(message, Cancel):
            for job in self.scheduler.cancel(session, message.number):
                self._unqueue(self._owners[session], job.payload)
            self._changed.set()
        elif isinstance(message, Park) and self.scheduler.state_tokens is None:
            session.parked = True
            self._changed.set()
        elif isinstance(message, Close | Park):
            self._close(session)

    def drop(self, link: Link) -> None:
        for session in [session for session, owner in self._owners.items() if owner.link is link]:
            self._close(session)

    def ask_to_leave(self) -> None:
        for session, owner in self._owners.items():
            owner.link.send(Leaving(session.key))

    def are_idle(self) -> bool:
        return all(session.is_idle(time.monotonic()) for session in self._owners)

    def refuse(self, session: Session[Request], fault: Fault, reason: str) -> None:
        """Ends a session, and tells its client why."""
        if owner := self._owners.get(session):
            owner.link.send(Refusal(session.key, fault, reason))
            self._close(session)

    def refuse_all(self, fault: Fault, reason: str) -> None:
        for session in list(self._owners):
            self.refuse(session, fault, reason)

    def end_parked_with_adapters(self) -> None:
        for session in [session for session, owner in self._owners.items() if session.parked and owner.lora]:
            self.refuse(session, Fault.EVICTED, "its adapter's room was needed")

    def next_pass(self) -> list[tuple[Share[Request], Segment]]:
        """Plans a turn, and tells the sessions that it holds up or ends."""
        self._end_overdue(now := time.monotonic())
        turn = self.scheduler.plan(now)
        for session, reason in turn.invalid:
            self.refuse(session, Fault.INVALID, reason)
        for session in turn.evicted:
            self.refuse(session, Fault.EVICTED, "its pages were needed for another session, or have slid away")
        for session in turn.queued:
            if owner := self._owners.get(session):
                owner.link.send(Queued(session.key))
        return [(share, self._segment(share)) for share in turn.shares]

    def finish(self, share: Share[Request], output: torch.Tensor) -> None:
        session, request = share.session, share.job.payload
        if (owner := self._owners.get(session)) is None:
            return
        if not is_finite(output):
            self.refuse(session, Fault.OVERFLOW, f"the hidden states overflowed, on their way as {output.dtype}")
            return
        request.outputs.append(output)
        self.tokens_served += output.shape[0] * output.shape[1]
        if not self.scheduler.record(share, time.monotonic()):
            return
        self._unqueue(owner, request)
        if request.step.number >= session.wanted_from:
            self._answer(owner, request)

    def _answer(self, owner: _Owner, request: Request) -> None:
        step, hidden = request.step, torch.cat(request.outputs, 1) if len(request.outputs) > 1 else request.outputs[0]
        if not step.onward and step.keep is not None and step.keep < hidden.shape[1]:
            hidden = hidden[:, hidden.shape[1] - step.keep :]
        states = compress(hidden, request.compression)
        if step.onward:
            target = step.onward[0]
            onward = Step(target.session, target.number, step.position, step.order, step.onward[1:], step.keep)
            self._neighbours.pass_on(target.peer, onward, states | request.passed)
        owner.link.send(Output(step.session, step.number), states)

    def _unqueue(self, owner: _Owner, request: Request) -> None:
        self._backlog.remove(owner.link.peer, nbytes := request.inputs.nbytes)
        owner.queued_bytes -= nbytes

    def _give_up_parked(self, peer: str) -> None:
        if not (parked := [session for session in self._owners if session.peer == peer and session.parked]):
            raise RefusedError(Fault.BUSY, f"a peer may have {limits.MAX_SESSIONS_PER_PEER} sessions")
        self.refuse(parked[0], Fault.EVICTED, "its peer has too many sessions")

    def _end_overdue(self, now: float) -> None:
        """None of these is an error for the client, which rebuilds the session here or elsewhere."""
        rules = self._rules
        if now - self._swept_at < _SWEEP_SECONDS:
            return
        self._swept_at = now
        for session, owner in list(self._owners.items()):
            if (job := session.jobs.get(session.next_number)) is not None:
                if now - job.payload.arrived_at > (rules.request_timeout or math.inf):
                    self.refuse(session, Fault.BUSY, f"a step waited for {rules.request_timeout:g} s")
            elif now - session.active_at > rules.step_timeout:
                self.refuse(session, Fault.EVICTED, f"it sent no step for {rules.step_timeout:g} s")
            elif now - owner.opened_at > (rules.session_timeout or math.inf):
                self.refuse(session, Fault.EVICTED, f"it was open for {rules.session_timeout:g} s")

    def _segment(self, share: Share[Request]) -> Segment:
        job, owner = share.job, self._owners[share.session]
        owner.padded |= job.payload.inputs.mask is not None
        # The table is copied, since the session may close while the compute thread reads it.
        table = [list(row) for row in share.session.table]
        inputs = job.payload.inputs.between(share.start, share.end)
        position, order = job.position + share.start, None if share.start else job.order
        segment = Segment(
            inputs, position, table, job.copies or (), owner.padded, None, order, owner.memory, owner.lora
        )
        if self.scheduler.window is None:
            return segment
        table = [list(row) for row in share.session.sliding_table]
        sliding = replace(
            segment, position=position - share.session.sliding_start, table=table, copies=job.sliding_copies
        )
        return replace(segment, sliding=sliding)

    def _submit(self, session: Session[Request], step: Step, tensors: Mapping[str, RawTensor]) -> None:
        if session.has_seen(step.number) or session.parked:
            return
        try:
            inputs = Inputs.decode(tensors)
            inputs.check(self._config, session.blocks, step.position)
            if inputs.length == 0:
                raise InvalidRequestError("A step has no tokens")
            if step.position + inputs.length > self.max_length:
                raise InvalidRequestError(f"Maximum length exceeded: this server allows {self.max_length} tokens")
            owner, passed = self._owners[session], {name: tensors[name] for name in TOKEN_MARKS if name in tensors}
            request = Request(step, inputs, time.monotonic(), passed, "int8" if is_int8(tensors) else None)
            self._backlog.add(owner.link.peer, inputs.nbytes)
            owner.queued_bytes += inputs.nbytes
            self.scheduler.submit(
                session, step.number, Job(step.position, inputs.rows, inputs.length, step.order, request)
            )
        except InvalidRequestError as error:
            self.refuse(session, Fault.INVALID, str(error))
        except RefusedError as refusal:
            self.refuse(session, refusal.fault, refusal.reason)
        self._changed.set()

    def _close(self, session: Session[Request]) -> None:
        owner = self._owners.pop(session)
        self._backlog.remove(owner.link.peer, owner.queued_bytes)
        self._by_peer -= Counter([owner.link.peer])
        self.scheduler.close(session)
        self._changed.set()
