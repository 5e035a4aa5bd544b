"""Repeats one hop's work on other servers, beside the session, and finds out who is wrong if they disagree."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import torch

from tepals.client.audit.witness import Opinion, Subject, Witness, compute_here, finest_holders
from tepals.client.config import ClientConfig
from tepals.client.session.hop import Answer, Hop
from tepals.client.session.replay_log import Chunk
from tepals.core.audit import Tally, tolerance
from tepals.core.errors import CheckpointError, DisputeError, NoRouteError, TepalsError
from tepals.core.records import ServerRecord

logger = logging.getLogger(__name__)

_EXHIBITS = 12  # the latest chunks, on which a third opinion is compared
_WITNESSES = 4  # that a strict audit tries in a row


class _Exhibit(NamedTuple):
    chunk: Chunk
    claimed: torch.Tensor
    second: torch.Tensor


def distances(inputs: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """[rows, length]. An output may have only the last positions. The scale is one that a lone liar cannot inflate."""
    length = min(ours.shape[1], theirs.shape[1])
    inputs, ours, theirs = (each[:, each.shape[1] - length :].double() for each in (inputs, ours, theirs))
    scale = torch.maximum(inputs.norm(dim=2), torch.minimum(ours.norm(dim=2), theirs.norm(dim=2)))
    return torch.div((ours - theirs).norm(dim=2), scale.clamp(min=1e-30))


def _count(tally: Tally, chunk: Chunk, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    apart = distances(chunk.inputs.hidden, ours, theirs)
    start = chunk.inputs.length - apart.shape[1]
    for real, row in zip(chunk.inputs.attended()[:, start:].tolist(), apart.tolist(), strict=True):
        for nth in filter(real.__getitem__, range(len(row))):
            tally.add(chunk.position + start + nth, row[nth])


class Audit:
    """When it ends, it has told the view of any wrong server. `spoiled_from` and `error` are for the session."""

    def __init__(
        self, subject: Subject, hop: Hop, settings: ClientConfig, strict: bool, news: Callable[[], None]
    ) -> None:
        self._subject, self._view, self.hop, self._settings, self._news = subject, subject.view, hop, settings, news
        self.strict = strict
        self.unchecked: set[Chunk] = set()
        self.spoiled_from: int | None = None  # the position from which the hop's outputs were wrong
        self.error: Exception | None = None
        self.has_ended = False
        self._blocks, self._log, self._exhibits = hop.span.blocks, list[Chunk](), list[_Exhibit]()
        self._waiting, self._arrived = deque[tuple[Chunk, Answer]](), asyncio.Event()
        self._tally: Tally | None = None
        self._wire = {settings.compression or "float32"}  # the precisions in which states travel
        self._witness: Witness | None = None

    def start(self, held: Sequence[Chunk]) -> bool:
        """`held` is what the hop's cache begins with. False if there is nothing to be done."""
        if (record := self._view.record(self.hop.peer)) is None or not (self.strict or self._others({self.hop.peer})):
            return False
        self._record = record
        for chunk in held:
            self._note(Answer(chunk, chunk.inputs.hidden[:, :0]))
        self.hop.witness = self._note
        self._view.keep_running(self._run())
        return True

    def _note(self, answer: Answer | None) -> None:
        if answer is not None:
            self.unchecked.add(answer.chunk)
            self._wire.add(str(answer.output.dtype).removeprefix("torch."))
            self._waiting.append((self.hop.own_part(answer.chunk), answer))
        self._arrived.set()

    async def _run(self) -> None:
        try:
            await self._follow()
        except Exception as error:  # whatever it is, a strict session must not go on unchecked
            if self.strict or isinstance(error, DisputeError):
                self.error = error
            is_routine = isinstance(error, TepalsError) and not isinstance(error, DisputeError)  # a witness has left
            logger.log(logging.DEBUG if is_routine else logging.WARNING, "An audit has ended: %s", error)
        finally:
            self.hop.witness, self.has_ended = None, True
            self.unchecked.clear()
            self._dismiss_witness()
            self._news()

    async def _follow(self) -> None:
        while self._waiting or self.hop.witness is not None:
            if self._waiting:
                await self._check_waiting()
                if self.spoiled_from is not None:
                    return
                self._news()
            else:
                self._arrived.clear()
                await self._arrived.wait()
        if any(exhibit.claimed.numel() for exhibit in self._exhibits):
            self._view.note_agreement([self.hop.peer], self._blocks)

    async def _check_waiting(self) -> None:
        """Stops early at a disagreement. If the hop is cleared, a new witness is shown the rest."""
        chunks = [chunk for chunk, _ in self._waiting]
        second = await self._second_opinion(chunks)
        tally = self._new_tally(self._record.precisions, second.precisions)
        tally = self._tally = self._tally if self._tally and self._tally.tolerance == tally.tolerance else tally
        for output in second.outputs[-len(chunks) :]:
            chunk, answer = self._waiting.popleft()
            self._log.append(chunk)
            self._exhibits = [*self._exhibits[1 - _EXHIBITS :], _Exhibit(chunk, answer.output, output)]
            _count(tally, chunk, answer.output, output)
            if tally.disagrees:
                self._dismiss_witness()
                await self._settle(self._log, second, tally.since or 0)
            self.unchecked.discard(answer.chunk)
            if self._witness is None:
                return

    async def _second_opinion(self, chunks: Sequence[Chunk], retries: int = _WITNESSES - 1) -> Opinion:
        try:
            if self._witness is not None:
                return await self._witness.ask(chunks)
            self._witness, self._tally, self._exhibits = self._new_witness(), None, []
            return await self._witness.ask([*self._log, *chunks])
        except TepalsError:
            self._dismiss_witness()
            if not self.strict or not retries:
                raise
        await self._view.refresh(anew=True)
        return await self._second_opinion(chunks, retries - 1)

    def _dismiss_witness(self) -> None:
        if self._witness is not None:
            self._witness.close()
            self._witness = None

    async def _settle(self, log: Sequence[Chunk], second: Opinion, since: int) -> None:
        claimed = Opinion(
            frozenset({self.hop.peer}), frozenset(self._record.precisions), [each.claimed for each in self._exhibits]
        )
        second = replace(second, outputs=[each.second for each in self._exhibits])
        if self.hop.exposed:
            # The server before it may have passed on something other than what it showed the client.
            again = await self._ask([self._record], log)
            if again is None or not self._differ(again, second):
                self._view.note_spoiled(self.hop.peer)
                self.spoiled_from = since
                return
        for judge in (self._third_server, self._client):
            if (third := await judge(log, claimed.peers | second.peers)) is None:
                continue
            hop_is_wrong, witness_is_wrong = self._differ(claimed, third), self._differ(second, third)
            if hop_is_wrong and (not witness_is_wrong or not third.peers):
                self._view.note_wrong(claimed.peers)
                self.spoiled_from = since
            if witness_is_wrong and (not hop_is_wrong or not third.peers):
                self._view.note_wrong(second.peers)
            # A third that agrees with both clears both, unless it is too coarse to tell them apart.
            is_fine = tolerance(third.precisions) <= min(tolerance(each.precisions) for each in (claimed, second))
            if hop_is_wrong != witness_is_wrong or not third.peers or (is_fine and not hop_is_wrong):
                for cleared, is_wrong in (claimed, hop_is_wrong), (second, witness_is_wrong):
                    self._view.note_agreement(() if is_wrong else cleared.peers, self._blocks)
                return
        self._view.note_dispute(peers := [self.hop.peer, *sorted(second.peers)], self._blocks)
        raise DisputeError(
            f"Servers {' and '.join(peers)} give different results for blocks {self._blocks}, from position {since} "
            "on, and no third can settle it. Set audit_download=True, start another server, or use blocked_servers",
            peers,
        )

    async def _third_server(self, log: Sequence[Chunk], parties: Collection[str]) -> Opinion | None:
        return await self._ask(servers, log) if (servers := self._others(parties)) else None

    async def _client(self, log: Sequence[Chunk], parties: Collection[str]) -> Opinion | None:
        adapter, checkpoint = self._subject.adapter, self._subject.checkpoint
        if not self._settings.audit_download or adapter.digest:  # only servers have a hosted adapter
            return None
        logger.warning("Computing blocks %s here, to settle a disagreement between servers", self._blocks)
        try:
            if await asyncio.to_thread(lambda: checkpoint.fingerprint) != self._view.model:
                raise CheckpointError(f"{checkpoint.source} no longer has the weights that the swarm serves")
            return await asyncio.to_thread(
                compute_here, checkpoint, self._blocks, adapter.lora, log, len(self._exhibits)
            )
        except TepalsError as error:
            logger.warning("%s", error)
            return None

    async def _ask(self, servers: Collection[ServerRecord], log: Sequence[Chunk]) -> Opinion | None:
        try:
            with closing(Witness(self._subject, servers, self._blocks, self._settings)) as witness:
                opinion = await witness.ask(log)
        except TepalsError as error:
            logger.debug("No opinion: %s", error)
            return None
        return replace(opinion, outputs=opinion.outputs[-len(self._exhibits) :])

    def _new_witness(self) -> Witness:
        if not (servers := self._others({self.hop.peer})):
            raise no_witness(self.hop, self._settings)
        return Witness(self._subject, servers, self._blocks, self._settings)

    def _others(self, parties: Collection[str]) -> list[ServerRecord]:
        digest, own = self._subject.adapter.digest, self._view.record(self.hop.peer)
        records = [
            record
            for record in self._view.records(self._settings)
            if record.peer not in parties
            and not self._view.is_banned(record.peer)
            and (not digest or digest in record.adapter_digests)
        ]
        return finest_holders(
            records, self._blocks, min(tolerance(own.precisions if own else ()), tolerance(["bfloat16"]))
        )

    def _new_tally(self, ours: Collection[str], theirs: Collection[str]) -> Tally:
        return Tally.between({*ours, *self._wire}, {*theirs, *self._wire}, self._subject.has_experts)

    def _differ(self, ours: Opinion, theirs: Opinion) -> bool:
        tally = self._new_tally(ours.precisions, theirs.precisions)
        for exhibit, a, b in zip(self._exhibits, ours.outputs, theirs.outputs, strict=True):
            _count(tally, exhibit.chunk, a, b)
        return tally.disagrees


def no_witness(hop: Hop, settings: ClientConfig) -> TepalsError:
    if not settings.strict_audit:
        return DisputeError(
            f"Server {hop.peer} has disagreed with another, and no other holder of blocks {hop.span.blocks} is there "
            "to check it. Start another server, or use blocked_servers",
            [hop.peer],
        )
    return NoRouteError(
        f"strict_audit needs a second server of blocks {hop.span.blocks}, and there is none", [hop.span.blocks]
    )
