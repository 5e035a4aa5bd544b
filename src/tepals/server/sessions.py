"""The server's side of the protocol: takes frames into the scheduler, and sends results on their way."""

import asyncio
import math
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import PreTrainedConfig

from tepals.core import limits
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.frames import Frame, RawTensor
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
    SessionMessage,
    Step,
)
from tepals.core.scheduler import Job, Scheduler, Session, Share
from tepals.model.inputs import Inputs, is_finite
from tepals.model.packing import Segment
from tepals.net.dialer import Dialer
from tepals.net.link import Link
from tepals.server.config import ServerConfig

CLIENT_PATIENCE = 8.0  # longer than a client gives a server, as a client's program may hold the interpreter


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
    padded: bool = False
    queued_bytes: int = 0
    memory: dict[str, Any] = field(default_factory=dict)


class Sessions:
    def __init__(
        self, scheduler: Scheduler[Request], config: PreTrainedConfig, model: str, dialer: Dialer, rules: ServerConfig
    ) -> None:
        self.scheduler = scheduler
        self.changed = asyncio.Event()  # there may be work for the worker
        self.unavailable: str | None = "it is still loading"  # why sessions are refused, if they are
        self._config, self._model, self._dialer, self._rules = config, model, dialer, rules
        self._span = Blocks(0, 0)
        self._links: set[Link] = set()
        self._owners: dict[Session[Request], _Owner] = {}
        self._by_peer: defaultdict[str, set[Session[Request]]] = defaultdict(set)
        self._queued_bytes = 0
        self._max_queued_bytes = limits.CAPPED_QUEUED_BYTES if rules.max_memory else limits.MAX_TOTAL_QUEUED_BYTES
        self.tokens_served = 0
        self.max_length: int = min(config.max_position_embeddings, rules.inference_max_length or sys.maxsize)

    async def serve_link(self, peer: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(peer, (reader, writer), patience=CLIENT_PATIENCE, max_unsent=limits.MAX_UNSENT_BYTES)
        peers_links = sum(other.peer == peer for other in self._links)
        if len(self._links) >= limits.MAX_LINKS or peers_links >= limits.MAX_LINKS_PER_PEER:
            link.close("the server has too many links")
            return
        self._links.add(link)
        try:
            await link.run(lambda frame: self._on_frame(link, frame))
        finally:
            self._links.discard(link)
            for session in [session for session, owner in self._owners.items() if owner.link is link]:
                self._close(session)

    def admit(self, span: Blocks) -> None:
        self._span, self.unavailable = span, None

    async def drain(self, timeout: float) -> None:
        """Serves the sessions that it has until they move, end or fall idle, or the time is up."""
        self.unavailable = "it is giving up these blocks"
        for session, owner in self._owners.items():
            owner.link.send(Leaving(session.key))
        deadline = time.monotonic() + timeout
        while (now := time.monotonic()) < deadline and not all(session.is_idle(now) for session in self._owners):
            await asyncio.sleep(0.05)
        self.refuse_all(Fault.FAILED, self.unavailable)

    def shut(self) -> None:
        self.unavailable = "it is stopping"
        for link in self._links:
            link.close("the server is stopping")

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
        self._count_queued(session, -request.inputs.nbytes)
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
        segment = Segment(inputs, position, table, job.copies or (), owner.padded, order=order, memory=owner.memory)
        if self.scheduler.window is None:
            return segment
        table = [list(row) for row in share.session.near_table]
        near = replace(segment, position=position - share.session.near_start, table=table, copies=job.near_copies)
        return replace(segment, near=near)

    def _on_frame(self, link: Link, frame: Frame) -> None:
        message = frame.message
        if not isinstance(message, SessionMessage):
            return
        session = self.scheduler.sessions.get(message.session)
        if session is None:
            if isinstance(message, Open):
                self._open(link, message)
        elif isinstance(message, Step):
            self._submit(session, message, frame.tensors)
        elif link is not self._owners[session].link:
            return
        elif isinstance(message, Check) and not session.has_seen(message.number):
            link.send(Missed(session.key, message.number))
        elif isinstance(message, Close):
            self._close(session)

    def _open(self, link: Link, request: Open) -> None:
        blocks = Blocks(request.start, request.end)
        if self.unavailable is not None:
            link.send(Refusal(request.session, Fault.FAILED, self.unavailable))
        elif request.model != self._model or not self._span.holds(blocks):
            link.send(Refusal(request.session, Fault.FAILED, f"it holds blocks {self._span} of model {self._model}"))
        elif len(self._by_peer[link.peer]) >= limits.MAX_SESSIONS_PER_PEER:
            link.send(Refusal(request.session, Fault.BUSY, f"a peer may have {limits.MAX_SESSIONS_PER_PEER} sessions"))
        else:
            session = self.scheduler.open(request.session, request.born, blocks, time.monotonic())
            self._owners[session] = _Owner(link, session.active_at)
            self._by_peer[link.peer].add(session)

    def _submit(self, session: Session[Request], step: Step, tensors: Mapping[str, RawTensor]) -> None:
        if session.has_seen(step.number):
            return
        peers_bytes = sum(self._owners[own].queued_bytes for own in self._by_peer[self._owners[session].link.peer])
        if peers_bytes > limits.MAX_QUEUED_BYTES or self._queued_bytes > self._max_queued_bytes:
            self.refuse(session, Fault.BUSY, "too many steps are waiting")
            return
        try:
            inputs = Inputs.decode(tensors)
            inputs.check(self._config, session.blocks, step.position)
            if inputs.length == 0:
                raise InvalidRequestError("A step has no tokens")
            if step.position + inputs.length > self.max_length:
                raise InvalidRequestError(f"Maximum length exceeded: this server allows {self.max_length} tokens")
            request = Request(step, inputs, time.monotonic())
            self.scheduler.submit(
                session, step.number, Job(step.position, inputs.rows, inputs.length, step.order, request)
            )
            self._count_queued(session, inputs.nbytes)
        except InvalidRequestError as error:
            self.refuse(session, Fault.INVALID, str(error))
        self.changed.set()

    def _count_queued(self, session: Session[Request], nbytes: int) -> None:
        self._owners[session].queued_bytes += nbytes
        self._queued_bytes += nbytes

    def _close(self, session: Session[Request]) -> None:
        self._count_queued(session, -self._owners[session].queued_bytes)
        peer = self._owners.pop(session).link.peer
        self._by_peer[peer].remove(session)
        if not self._by_peer[peer]:
            del self._by_peer[peer]
        self.scheduler.close(session)
        self.changed.set()
