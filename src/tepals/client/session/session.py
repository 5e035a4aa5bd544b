"""`InferenceSession`: the caller's side of a session. It checks each step, hands it to the event loop, and waits."""

import operator
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch

from tepals.client.audit.audited_driver import AuditedDriver, WrongAnswer
from tepals.client.audit.witness import AuditContext
from tepals.client.session.cursor import Cursor, Order
from tepals.client.session.driver import Driver, StepResult
from tepals.client.session.pipeline import Pipeline
from tepals.client.session.replay_log import Chunk, ReplayLog
from tepals.client.session.step_inputs import as_one_call, gather_inputs
from tepals.client.session.transcript import Transcript
from tepals.client.swarm.connection import Connection, outcome
from tepals.client.swarm.manager import RemoteSequenceManager
from tepals.client.swarm.pinned_adapter import PinnedAdapter
from tepals.client.training.adapters import OwnAdapter, lora_of
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.routing import RemoteSpan
from tepals.model.families.traits import has_experts
from tepals.model.states.inputs import Inputs

Active = tuple[RemoteSequenceManager, Blocks, "InferenceSession | None"]

# The sessions that `with` blocks have made active in this thread or task, innermost last.
ACTIVE: ContextVar[tuple[Active, ...]] = ContextVar("tepals_active_sessions", default=())


class InferenceSession:
    """Steps through remote blocks, which keep their KV caches between steps.

    Servers hold nothing that the session cannot rebuild, so a step that raises leaves it as it was. docs/python.md
    lists the members that are public.
    """

    def __init__(
        self,
        sequence_manager: RemoteSequenceManager,
        max_length: int | None = None,
        *,
        blocks: Blocks | None = None,
        adapter: OwnAdapter | None = None,
    ) -> None:
        limit = sequence_manager.config.max_position_embeddings
        if max_length is not None and not 0 < _whole_number("max_length", max_length) <= limit:
            raise InvalidRequestError(f"max_length is {max_length}, but must be from 1 to the model's limit of {limit}")
        self.sequence_manager = sequence_manager
        self.max_length = max_length
        self.blocks = Blocks(0, len(sequence_manager)) if blocks is None else blocks
        self.scope = ""  # only sessions of one scope share prefixes
        self.wrong_answers: list[WrongAnswer] = []  # audits add to it, even after the session has ended
        self.cursor = Cursor()
        self.transcript = Transcript()
        self.travel_seconds = 0.0  # what a step spends on the links of `route`
        self._route: list[RemoteSpan] = []
        self._log = ReplayLog()
        self._own_adapter = adapter
        self._adapter = PinnedAdapter()
        self._by_block = False
        self._driver: Driver | None = None
        self._connection: Connection | None = None  # on whose event loop the driver lives
        self._leave: Callable[[], object] = lambda: None
        self._awaited: Future[StepResult] | None = None
        self._closed = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        ACTIVE.set((*ACTIVE.get(), (self.sequence_manager, self.blocks, self)))
        return self

    def __exit__(self, *_: object) -> None:
        ACTIVE.set(tuple(entry for entry in ACTIVE.get() if entry[2] is not self))
        self.close()

    @property
    def position(self) -> int:
        """How many tokens the session holds. Setting it rewinds, which costs no round trip."""
        return self.cursor.position

    @position.setter
    def position(self, position: int) -> None:
        self.rewind(position, trim=True)

    @property
    def output_ids(self) -> torch.Tensor | None:
        """The conversation so far, which `generate` continues. Its last token has been chosen, but not yet fed."""
        return self.transcript.ids

    @output_ids.setter
    def output_ids(self, ids: torch.Tensor | None) -> None:
        self.transcript.record(ids, self.transcript.offset, self.position)

    @property
    def route(self) -> list[RemoteSpan]:
        """The servers that ran the latest step."""
        return list(self._route)

    def step(
        self,
        inputs: torch.Tensor,
        prompts: torch.Tensor | None = None,
        hypo_ids: torch.Tensor | None = None,
        *,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Runs hidden states of shape [batch, length, hidden size] at the session's position.

        `prompts`, of shape [blocks, batch or 1, prefix, hidden size], are added to the step's first positions before
        each block. With `hypo_ids`, row i continues what was row `hypo_ids[i]`. `attention_mask` and `position_ids`
        are [batch, length], for this step's tokens.
        """
        return self.advance(gather_inputs(inputs, attention_mask, position_ids, prompts), hypo_ids)[0].to(inputs.device)

    def advance(
        self,
        inputs: Inputs,
        hypo_ids: torch.Tensor | None = None,
        *,
        prefix: int = 0,
        by_block: bool = False,
        keep: int | None = None,
    ) -> list[torch.Tensor]:
        """Runs a step. Returns the output of the last block, or `by_block` of each, or only its last `keep` positions.

        The first `prefix` positions of a first step are a tuned prompt, which the session does not count or show.
        """
        with self._lock:
            order = self.cursor.order if hypo_ids is None else self.cursor.reordered(torch.as_tensor(hypo_ids))
            count = len(self.blocks) if by_block else 1
            self._check(inputs, order, prefix)
            if inputs.length == 0:
                self.cursor.order = order
                return [inputs.hidden] * count
            if by_block and not self._by_block:
                self._by_block = True
                self.release()
            chunk = self._chunk(inputs, order)
            if keep is not None and not by_block:
                chunk.keep = min(keep, inputs.length)
            outputs = self.wait_for(self._send(chunk)).outputs()
            self.cursor.advance(inputs, order, prefix)
            return outputs[-count:]

    def assume(self, inputs: Inputs, prefix: int) -> None:
        """Logs a step that was computed outside the session. If the session is ever continued, that is replayed."""
        with self._lock:
            self._log.append([self._chunk(inputs, None)])
            self.cursor.advance(inputs, None, prefix)

    @property
    def can_send_ahead(self) -> bool:
        return self.cursor.is_plain and not self._by_block

    def send_ahead(self, inputs: Inputs, skipped: int) -> Future[StepResult]:
        """Sends drafted tokens, `skipped` positions after the session's, and does not wait. The position stays."""
        with self._lock:
            self._check(inputs, None, 0, skipped)
            return self._send(Chunk(self.cursor.server_position + skipped, inputs, {self.blocks.start: inputs.hidden}))

    def accept(self) -> None:
        """Moves past one of the tokens that were sent ahead."""
        with self._lock:
            self.cursor.position += 1

    def drop_ahead(self) -> None:
        """Cancels the steps that were sent ahead and have not come back."""
        self._tell_driver(Driver.cancel)

    def wait_for(self, step: Future[StepResult]) -> StepResult:
        self._awaited = step
        try:
            if self._closed:
                step.cancel()
            result = outcome(step)
        except BaseException:
            # Nobody knows how far the step has come, so no hop of its route can be used again, or parked.
            self._tell_driver(Driver.close)
            self.release()
            raise
        self._route, self.travel_seconds = result.route, result.travel_seconds
        return result

    def rewind(self, position: int, *, trim: bool = False) -> None:
        """Moves the position back. With `trim`, `output_ids` is cut to match."""
        with self._lock:
            if not 0 <= (position := _whole_number("position", position)) <= self.position:
                raise InvalidRequestError(f"position is {position}, but can only move back, from {self.position} to 0")
            self.cursor.rewind(position)
            self.transcript.rewind(position, trim=trim)

    def reorder(self, rows: torch.Tensor) -> None:
        """Makes row i a copy of row `rows[i]`, as of the next step."""
        with self._lock:
            self.cursor.order = self.cursor.reordered(rows)

    def release(self) -> None:
        """Gives up the servers' KV caches. The session can go on, at the price of a replay."""
        with self._lock:
            self._leave()
            self._driver = None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._log = ReplayLog()
            self.release()

    def interrupt(self) -> None:
        """From any thread: makes the step that is under way, and every later one, raise."""
        self._closed = True
        if (step := self._awaited) is not None:
            step.cancel()

    def _check(self, inputs: Inputs, order: Order, prefix: int, skipped: int = 0) -> None:
        if self._closed:
            raise InvalidRequestError("This session is closed. Open another with inference_session()")
        inputs.check(self.sequence_manager.config, self.blocks, self.cursor.server_position + skipped)
        if self.max_length is not None and self.position + skipped + inputs.length - prefix > self.max_length:
            raise InvalidRequestError(
                f"Maximum length exceeded: {self.position} tokens and {inputs.length - prefix} more, "
                f"but the session's max_length is {self.max_length}"
            )
        if self.position and inputs.rows != (rows := self.cursor.rows_after(order)):
            raise InvalidRequestError(f"This step has a batch of {inputs.rows}, but the session holds {rows} rows")

    def _chunk(self, inputs: Inputs, order: Order) -> Chunk:
        if self.position == 0:  # a session keeps the adapter that it began with
            adapter = self.sequence_manager.pin_adapter(lora_of(self._own_adapter))
            if not adapter.is_same(self._adapter):
                self.release()
            self._adapter = adapter
        inputs = as_one_call(inputs, self.sequence_manager.config, position := self.cursor.server_position)
        return Chunk(position, inputs, {self.blocks.start: inputs.hidden}, order)

    def _send(self, chunk: Chunk) -> Future[StepResult]:
        step, settings, result = chunk.split(), self.sequence_manager.settings(), Future[StepResult]()
        if (connection := self.sequence_manager.connection()) is not self._connection or self._driver is None:
            self._connection, self._driver = connection, self._new_driver(connection)
            # A session that is dropped without being closed must not keep its pages.
            self._leave = weakref.finalize(self, connection.post, self._driver.leave)
        connection.promise(result, partial(self._driver.submit, step, settings, result))
        return result

    def _new_driver(self, connection: Connection) -> Driver:
        manager = self.sequence_manager
        context = AuditContext(
            connection.servers, self._adapter, time.time(), manager.checkpoint, has_experts(manager.config)
        )
        scope = self.scope if manager.config.paged and not self._by_block else None
        return AuditedDriver(Pipeline(self._log, self.blocks, self._by_block), context, scope, self.wrong_answers)

    def _tell_driver(self, action: Callable[[Driver], None]) -> None:
        with self._lock:
            if self._driver is not None and self._connection is not None:
                self._connection.post(partial(action, self._driver))


def _whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidRequestError(f"{name} must be a whole number, not {value!r}") from None
