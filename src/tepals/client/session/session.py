"""`InferenceSession`: steps through remote blocks, which keep their KV caches between steps."""

import operator
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from transformers import PreTrainedConfig

from tepals.client.audit.witness import Subject
from tepals.client.session.pipeline import Errand
from tepals.client.session.replay_log import Chunk, History, compose
from tepals.client.session.session_driver import SessionRing, Terms, WrongAnswer
from tepals.client.swarm.connection import Connection, outcome
from tepals.client.swarm.manager import RemoteSequenceManager
from tepals.client.swarm.pinned_adapter import PinnedAdapter
from tepals.client.training.adapters import OwnAdapter, lora_of
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.routing import RemoteSpan
from tepals.model.families.traits import has_experts, short_rope_limit
from tepals.model.states.inputs import Inputs

Active = tuple[RemoteSequenceManager, Blocks, "InferenceSession | None"]

# The sessions that `with` blocks have made active in this thread or task, innermost last.
ACTIVE: ContextVar[tuple[Active, ...]] = ContextVar("tepals_active_sessions", default=())


class InferenceSession:
    """Servers hold nothing that the session cannot rebuild, so a step that raises leaves it as it was."""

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
        self.sequence_manager, self.max_length = sequence_manager, max_length
        self.blocks = Blocks(0, len(sequence_manager)) if blocks is None else blocks
        self._output_ids: torch.Tensor | None = None
        self._ids_known_to = 0  # steps past this position fed something other than output_ids
        self.ids_offset = 0  # positions before the first of output_ids, fed as embeddings or by `step`
        self.scope = ""  # only sessions of one scope share prefixes
        self.wrong_answers: list[WrongAnswer] = []  # audits add to it, even after the session has ended
        self._history = History()
        self._own_adapter, self._adapter, self._by_block = adapter, PinnedAdapter(), False
        self._prefix = 0  # positions that the servers hold before position 0
        self._position = self._rows = 0
        self._mask: torch.Tensor | None = None  # None until there is padding
        self._order: tuple[int, ...] | None = None  # a reordering that the servers have yet to hear of
        self._ring: SessionRing | None = None
        self._connection: Connection | None = None
        self._leave_ring: Callable[[], object] = lambda: None
        self._last_route: list[RemoteSpan] = []
        self.travel_seconds = 0.0  # what a step spends on the links of that route
        self._closed = False
        self._step: Future[Any] | None = None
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
        return self._position

    @position.setter
    def position(self, position: int) -> None:
        with self._lock:
            known_to = self._ids_known_to
            self.rewind(position)
            if self._output_ids is not None and position < known_to:
                self._output_ids = self._output_ids[:, : max(0, position - self.ids_offset)]
            self.ids_offset = min(self.ids_offset, position)

    @property
    def output_ids(self) -> torch.Tensor | None:
        """The conversation so far, which `generate` continues. Its last token has been chosen, but not yet fed."""
        return self._output_ids

    @output_ids.setter
    def output_ids(self, ids: torch.Tensor | None) -> None:
        self._output_ids, self._ids_known_to = ids, self._position

    @property
    def follows_output_ids(self) -> bool:
        return self._position <= self._ids_known_to

    @property
    def has_padding(self) -> bool:
        return self._mask is not None

    @property
    def rows(self) -> int:
        return self._rows if self._order is None else len(self._order)

    @property
    def route(self) -> list[RemoteSpan]:
        """The servers that ran the latest step."""
        return list(self._last_route)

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
        """A step. It returns the output of the last block, or `by_block` of each, or only its last `keep` positions.

        The first `prefix` positions of a first step are a tuned prompt, which the session does not count or show.
        """
        with self._lock:
            order = self._order if hypo_ids is None else self._reordered(torch.as_tensor(hypo_ids))
            ends = [block + 1 for block in self.blocks.indices] if by_block else [self.blocks.end]
            self._check(inputs, order, prefix)
            if inputs.length == 0:
                self._order = order
                return [inputs.hidden] * len(ends)
            if by_block and not self._by_block:
                self._by_block = True
                self.release()
            chunk = self._chunk(inputs, order, prefix)
            if keep is not None and not by_block:
                chunk.keep = min(keep, inputs.length)
            outputs = self.wait_for(self._send(chunk))
            self._commit(chunk.inputs, order)
            return outputs[-len(ends) :]

    def send_ahead(self, inputs: Inputs, skipped: int) -> Errand:
        """Sends a step that follows `skipped` positions after the session's, and does not wait. See `accept`."""
        with self._lock:
            self._check(inputs, None, 0, skipped)
            return self._send(Chunk(self._start + skipped, inputs, {self.blocks.start: inputs.hidden}))

    def accept(self) -> None:
        """Moves on by one of the positions that were sent ahead."""
        with self._lock:
            self._position += 1

    def drop_ahead(self) -> None:
        with self._lock:
            if self._ring is not None and self._connection is not None:
                self._connection.post(self._ring.cancel)

    def wait_for(self, errand: Errand) -> list[torch.Tensor]:
        self._step = errand.outputs
        try:
            if self._closed:
                errand.outputs.cancel()
            outputs = outcome(errand.outputs)
        except BaseException:
            self._abandon()
            raise
        self._last_route, self.travel_seconds = list(errand.route), errand.travel_seconds
        return outputs

    @property
    def is_plain(self) -> bool:
        """Whether it is one row of nothing but tokens, which can be sent ahead."""
        return (
            self._rows == 1
            and self._position > 0
            and not (self._mask is not None or self._order or self._prefix or self._by_block)
        )

    def close(self) -> None:
        with self._lock:
            self._closed, self._history = True, History()
            self.release()

    def interrupt(self) -> None:
        """From any thread: makes the step that is under way, and every later one, raise."""
        self._closed = True
        if (step := self._step) is not None:
            step.cancel()

    def release(self) -> None:
        """Gives the servers' pages up. The session can go on, at the price of a replay."""
        with self._lock:
            self._leave_ring()
            self._ring = None

    def rewind(self, position: int) -> None:
        """Moves the position back, and leaves `output_ids` alone."""
        with self._lock:
            if not 0 <= _whole_number("position", position) <= self._position:
                raise InvalidRequestError(f"position is {position}, but can only move back, from {self._position} to 0")
            self._prefix = self._prefix if position else 0
            self._position, self._ids_known_to = int(position), min(self._ids_known_to, position)
            if position == 0:
                self._order = self._mask = None

    def reorder(self, rows: torch.Tensor) -> None:
        """Makes row i a copy of row `rows[i]`, as of the next step."""
        with self._lock:
            self._order = self._reordered(rows)

    def attention_mask(self) -> torch.Tensor:
        """[rows, position]: False where the session holds padding."""
        with self._lock:
            if self._mask is None:
                return torch.ones(self.rows, self._position, dtype=torch.bool)
            return self._mask[slice(None) if self._order is None else list(self._order), : self._position]

    def assume(self, inputs: Inputs, prefix: int) -> None:
        """Logs a step that was computed elsewhere. If the session is ever continued, the servers compute it again."""
        with self._lock:
            self._history.append([self._chunk(inputs, None, prefix)])
            self._commit(inputs, None)

    def _reordered(self, rows: torch.Tensor) -> tuple[int, ...] | None:
        if self._position == 0 or not rows.numel():  # Petals' programs pass an empty tensor for none
            return self._order
        if (
            rows.ndim != 1
            or rows.dtype not in (torch.int32, torch.int64)
            or not all(0 <= row < self.rows for row in rows)
        ):
            raise InvalidRequestError(f"hypo_ids must list rows from 0 to {self.rows - 1}, not {rows.tolist()}")
        return compose(self._order, rows.tolist())

    def _check(self, inputs: Inputs, order: tuple[int, ...] | None, prefix: int, skipped: int = 0) -> None:
        if self._closed:
            raise InvalidRequestError("This session is closed. Open another with inference_session()")
        inputs.check(self.sequence_manager.config, self.blocks, self._start + skipped)
        if self.max_length is not None and self._position + skipped + inputs.length - prefix > self.max_length:
            raise InvalidRequestError(
                f"Maximum length exceeded: {self._position} tokens and {inputs.length - prefix} more, "
                f"but the session's max_length is {self.max_length}"
            )
        if self._position and inputs.rows != (rows := self._rows if order is None else len(order)):
            raise InvalidRequestError(f"This step has a batch of {inputs.rows}, but the session holds {rows} rows")

    @property
    def _start(self) -> int:
        """Of the next step, as the servers count."""
        return self._position and self._prefix + self._position

    def _chunk(self, inputs: Inputs, order: tuple[int, ...] | None, prefix: int) -> Chunk:
        if self._position == 0:  # a session keeps the adapter and the prompt that it began with
            adapter = self.sequence_manager.choose_adapter(lora_of(self._own_adapter))
            if not adapter.is_same(self._adapter):
                self.release()
            self._adapter, self._prefix = adapter, prefix
        inputs = as_one_call(inputs, self.sequence_manager.config, self._start)
        return Chunk(self._start, inputs, {self.blocks.start: inputs.hidden}, order)

    def _send(self, chunk: Chunk) -> Errand:
        errand = Errand(chunk.split(), self.sequence_manager.settings())
        if (connection := self.sequence_manager.connection()) is not self._connection or self._ring is None:
            self._connection, self._ring = connection, SessionRing(self._history, self._terms(connection))
            # A session that is dropped without being closed must not keep its pages.
            self._leave_ring = weakref.finalize(self, connection.post, self._ring.leave)
        connection.promise(errand.outputs, partial(self._ring.submit, errand))
        return errand

    def _terms(self, connection: Connection) -> Terms:
        manager = self.sequence_manager
        return Terms(
            subject=Subject(connection.view, self._adapter, manager.checkpoint, has_experts(manager.config)),
            blocks=self.blocks,
            by_block=self._by_block,
            prefixes=connection.prefixes if manager.config.paged and not self._by_block else None,
            scope=self.scope,
            wrong_answers=self.wrong_answers,
        )

    def _abandon(self) -> None:
        """Nobody knows how far a step that raised has come, so nothing of its route is kept."""
        with self._lock:
            if self._ring is not None and self._connection is not None:
                self._connection.post(self._ring.close)
            self.release()

    def _commit(self, inputs: Inputs, order: tuple[int, ...] | None) -> None:
        if self._mask is not None or inputs.mask is not None:
            self._order, new = order, inputs.attended()
            self._mask = torch.cat([self.attention_mask(), new], 1) if self._position else new[:, self._prefix :]
        self._position, self._rows, self._order = self._start + inputs.length - self._prefix, inputs.rows, None


def as_one_call(inputs: Inputs, config: PreTrainedConfig, position: int) -> Inputs:
    """The inputs, marked so that they give the same result however they are cut up."""
    if inputs.mask is not None and not config.pads:
        raise InvalidRequestError(f"{config.model_type} is not exact with padding when split. Run each row alone")
    limit = short_rope_limit(config)
    return inputs.reaching(int(inputs.positions(position).max()) + 1, limit) if limit else inputs


def gather_inputs(hidden: Any, mask: Any, position_ids: Any, prompts: Any) -> Inputs:
    """Copies the caller's tensors to the CPU, so that the log is safe from later changes to them."""
    given = {"hidden": hidden, "mask": mask, "position_ids": position_ids, "prompts": prompts}
    for name, tensor in given.items():
        if not isinstance(tensor, torch.Tensor) and (tensor is not None or name == "hidden"):
            raise InvalidRequestError(f"The {name} input must be a tensor, not {type(tensor).__name__}")
    inputs = Inputs(hidden.detach().to("cpu", copy=True))
    if mask is not None and not mask.all():
        inputs = replace(inputs, mask=(mask != 0).to("cpu", torch.uint8))
    if position_ids is not None:
        ids = position_ids.to("cpu", torch.int64, copy=True)
        inputs = replace(inputs, position_ids=ids.expand(len(hidden), -1) if ids.shape[:-1] == (1,) else ids)
    if prompts is not None and prompts.numel():  # Petals' programs pass an empty tensor for none
        inputs = replace(inputs, prompts=prompts.detach().to("cpu", copy=True))
    return inputs


def _whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidRequestError(f"{name} must be a whole number, not {value!r}") from None
