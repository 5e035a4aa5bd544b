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
    Check,
    Close,
    Fault,
    Leaving,
    Missed,
    Open,
    Output,
    Queued,
    Refusal,
    RefusedError,
    SessionMessage,
    Step,
)
from tepals.core.scheduler import Job, Scheduler, Session, Share
from tepals.model.inputs import Inputs, is_finite
from tepals.model.lora import Lora
from tepals.model.packing import Segment
from tepals.net.dialer import Dialer
from tepals.net.link import Link
from tepals.server.backlog import Backlog
from tepals.server.config import ServerConfig


@dataclass(eq=False)
class Request:
    """A step as it arrived, and its outputs so far."""

    step: Step
    inputs: Inputs
    arrived_at: float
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
        dialer: Dialer,
        rules: ServerConfig,
        backlog: Backlog,
        changed: asyncio.Event,
    ) -> None:
        self.scheduler = scheduler
        self._config, self._dialer, self._rules, self._backlog, self._changed = config, dialer, rules, backlog, changed
        self._owners: dict[Session[Request], _Owner] = {}
        self._by_peer = Counter[str]()
        self.tokens_served = 0
        self.max_length: int = min(config.max_position_embeddings, rules.inference_max_length or sys.maxsize)

    def open(self, link: Link, request: Open, lora: Lora | None) -> None:
        if request.session in self.scheduler.sessions:
            return
        if self._by_peer[link.peer] >= limits.MAX_SESSIONS_PER_PEER:
            raise RefusedError(Fault.BUSY, f"a peer may have {limits.MAX_SESSIONS_PER_PEER} sessions")
        blocks = Blocks(request.start, request.end)
        session = self.scheduler.open(request.session, request.born, blocks, time.monotonic())
        self._owners[session] = _Owner(link, session.active_at, lora)
        self._by_peer[link.peer] += 1

    def on_message(self, link: Link, message: SessionMessage, tensors: Mapping[str, RawTensor]) -> None:
        if (session := self.scheduler.sessions.get(message.session)) is None:
            return
        if isinstance(message, Step):
            self._submit(session, message, tensors)
        elif link is not self._owners[session].link:
            return
        elif isinstance(message, Check) and not session.has_seen(message.number):
            link.send(Missed(session.key, message.number))
        elif isinstance(message, Close):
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
        self._backlog.remove(owner.link.peer, request.inputs.nbytes)
        owner.queued_bytes -= request.inputs.nbytes
        hidden = torch.cat(request.outputs, 1) if len(request.outputs) > 1 else output
        step, tensors = request.step, replace(request.inputs, hidden=hidden, prompts=None).encode()
        if step.onward:
            # This is best effort: the client has the same output, and carries it if it does not arrive.
            target = step.onward[0]
            onward = Step(target.session, target.number, step.position, step.order, step.onward[1:])
            self._dialer.when_linked(target.peer, lambda link: link.send(onward, tensors))
        owner.link.send(Output(session.key, step.number), {"hidden": tensors["hidden"]})

    def _end_overdue(self, now: float) -> None:
        """None of these is an error for the client, which rebuilds the session here or elsewhere."""
        rules = self._rules
        if not (rules.request_timeout or rules.step_timeout or rules.session_timeout):
            return
        for session, owner in list(self._owners.items()):
            if (job := session.jobs.get(session.next_number)) is not None:
                if now - job.payload.arrived_at > (rules.request_timeout or math.inf):
                    self.refuse(session, Fault.BUSY, f"a step waited for {rules.request_timeout:g} s")
            elif now - session.active_at > (rules.step_timeout or math.inf):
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
        table = [list(row) for row in share.session.near_table]
        near = replace(segment, position=position - share.session.near_start, table=table, copies=job.near_copies)
        return replace(segment, near=near)

    def _submit(self, session: Session[Request], step: Step, tensors: Mapping[str, RawTensor]) -> None:
        if session.has_seen(step.number):
            return
        try:
            inputs = Inputs.decode(tensors)
            inputs.check(self._config, session.blocks, step.position)
            if inputs.length == 0:
                raise InvalidRequestError("A step has no tokens")
            if step.position + inputs.length > self.max_length:
                raise InvalidRequestError(f"Maximum length exceeded: this server allows {self.max_length} tokens")
            owner, request = self._owners[session], Request(step, inputs, time.monotonic())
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
