"""One audit: repeats a hop's work on a witness, beside the session, and finds out who is wrong if they disagree.

docs/security.md has the rules, and `core/audit.py` the tolerances.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import torch

from tepals.client.audit.nudge import Nudge, NudgedWitness, nudges
from tepals.client.audit.witness import AuditContext, Computed, Witness, compute_here, most_precise_holders
from tepals.client.config import ClientConfig
from tepals.client.session.hop import Hop
from tepals.client.session.late import Debt, Late
from tepals.client.session.replay_log import Chunk
from tepals.client.swarm.off_loop import off_loop
from tepals.core.audit import Tally, tolerance
from tepals.core.errors import CheckpointError, DisputeError, NoRouteError, TepalsError
from tepals.core.records import ServerRecord
from tepals.core.routing import RemoteSpan
from tepals.model.states.codec import as_dtype
from tepals.model.states.compression import dtype_name

logger = logging.getLogger(__name__)

_SAMPLES = 12  # the latest chunks, on which a tie-breaker is compared with both parties
_COPY_SECONDS = 0.05  # between looks for a copy
_WITNESSES = 4  # that a strict audit tries in a row


class _Answer(NamedTuple):
    original: Chunk  # the session's
    chunk: Chunk  # as the hop alone saw it
    output: torch.Tensor


class _Sample(NamedTuple):
    chunk: Chunk
    claimed: torch.Tensor  # by the hop
    second: torch.Tensor  # by the witness


class Audit:
    """It records a wrong server in the client's `Reputation`. Its public attributes are for the session."""

    def __init__(
        self, context: AuditContext, hop: Hop, settings: ClientConfig, strict: bool, on_progress: Callable[[], None]
    ) -> None:
        self.strict = strict
        self.unchecked: set[Chunk] = set()
        self.wrong_from: int | None = None  # the position from which the hop's outputs were wrong
        self.error: Exception | None = None
        self.is_impatient = False  # a copy is so late that it should be hurried
        self.debtor: RemoteSpan | None = None  # whose copy never came, which has ended the audit
        self.has_ended = False
        self._context = context
        self._servers = context.servers
        self._reputation = context.servers.reputation
        self._hop = hop
        self._peer = hop.span.peer_id
        self._blocks = hop.span.blocks
        self._settings = settings
        self._on_progress = on_progress
        self._awaited = deque[tuple[Chunk, torch.Tensor | Late, torch.Tensor | Late]]()  # with inputs and outputs
        self._answers = deque[_Answer]()  # that wait to be checked
        self._changed = asyncio.Event()
        self._hop_has_ended = False
        self._checked: list[Chunk] = []
        self._samples: list[_Sample] = []
        self._wire_precisions = {settings.compression or "float32"}
        self._witness: Witness | None = None
        self._nudged: dict[tuple[frozenset[str], Nudge], NudgedWitness] = {}  # by the servers that they repeat
        self._tally: Tally | None = None

    def start(self, cached: Sequence[Chunk]) -> bool:
        """Begins, for a hop whose KV cache starts with the chunks `cached`. Returns False if it cannot be audited."""
        if (record := self._servers.record(self._peer)) is None or not (self.strict or self._others({self._peer})):
            return False
        self._record = record
        if not all(chunk.will_have(self._blocks.start) for chunk in cached):
            self._reputation.note_unaudited([self._peer])
            return False
        for chunk in cached:
            self.check(chunk, chunk.inputs.hidden[:, :0])  # the witness needs them, but there is no output to compare
        self._servers.run_in_background(self._run())
        return True

    def check(self, chunk: Chunk, output: torch.Tensor | Late) -> None:
        """Queues one of the hop's answers. Its input and its output may both be copies that have yet to come."""
        start = self._blocks.start
        given = chunk.late[start] if (known := chunk.state(start)) is None else known
        for each in given, output:
            if isinstance(each, Late):
                each.debt.is_audited = True
        self.unchecked.add(chunk)
        self._wire_precisions.add(dtype_name(chunk.inputs.hidden.dtype))
        self._awaited.append((chunk, given, output))
        self._changed.set()

    def finish(self) -> None:
        """Lets the audit end, once it has checked the answers that it has."""
        self._hop_has_ended = True
        self._changed.set()

    async def _run(self) -> None:
        try:
            await self._follow()
        except Exception as error:  # whatever it is, a strict session must not go on unchecked
            if self.strict or isinstance(error, DisputeError):
                self.error = error
            is_routine = isinstance(error, TepalsError) and not isinstance(error, DisputeError)  # a witness has left
            logger.log(logging.DEBUG if is_routine else logging.WARNING, "An audit has ended: %s", error)
        finally:
            self.has_ended = True
            for late in [each for _, *both in self._awaited for each in both if isinstance(each, Late)]:
                late.debt.is_audited = False
            self._dismiss_witness()
            self._on_progress()

    async def _follow(self) -> None:
        while self._answers or self._awaited or not self._hop_has_ended:
            if self._awaited and not self._answers:
                await self._await_copies()
            if self._answers:
                await self._check_answers()
                if self.wrong_from is not None:
                    return
                self._on_progress()
            else:
                self._changed.clear()
                await self._changed.wait()
        if any(sample.claimed.numel() for sample in self._samples):
            self._reputation.note_agreement([self._peer], self._blocks)

    async def _await_copies(self) -> None:
        """Waits until the oldest answer is whole, and takes all that are."""
        began, timeout = time.monotonic(), self._settings.request_timeout
        while self._awaited:
            chunk, *both = self._awaited[0]
            given, output = (each.get() if isinstance(each, Late) else each for each in both)
            if given is not None and output is not None:
                self._awaited.popleft()
                own = self._hop.own_part(chunk, given, output.shape[1] if output.shape[1] < given.shape[1] else None)
                self._answers.append(_Answer(chunk, own, as_dtype(output, own.inputs.hidden.dtype)))
            elif self._answers:
                return
            else:
                debt = next(each.debt for each in both if isinstance(each, Late) and each.debt.value is None)
                await self._wait_for(debt, time.monotonic() - began, timeout)

    async def _wait_for(self, debt: Debt, waited: float, timeout: float) -> None:
        if debt.is_abandoned or waited > timeout:
            self.debtor = debt.debtor
            self._reputation.note_unaudited({self._peer, debt.debtor.peer_id})
            raise NoRouteError(f"Server {self._peer} could not be audited, as a copy never came", [self._blocks])
        if waited > timeout / 2 and not self.is_impatient:
            self.is_impatient = True
            self._on_progress()
        await asyncio.sleep(_COPY_SECONDS)

    async def _check_answers(self, retries: int = _WITNESSES - 1) -> None:
        """Compares the waiting answers with the witness's. After a disagreement, a new witness gets the rest."""
        chunks = [answer.chunk for answer in self._answers]
        second = await self._ask_witness(chunks)
        tally = self._new_tally(self._record.precisions, second.precisions)
        tally = self._tally = self._tally if self._tally and self._tally.tolerance == tally.tolerance else tally
        for output in second.outputs[-len(chunks) :]:
            answer = self._answers.popleft()
            self._checked.append(answer.chunk)
            self._samples = [*self._samples[1 - _SAMPLES :], _Sample(answer.chunk, answer.output, output)]
            _count(tally, answer.chunk, answer.output, output)
            if tally.disagrees and self._context.has_experts:
                try:
                    tally = self._tally = await self._compare(*self._parties(second))
                except TepalsError:  # the witness has left before it could be nudged
                    if not self.strict or not retries:
                        raise
                    self._dismiss_witness()
                    self._checked.pop()
                    self._answers.appendleft(answer)
                    await self._check_answers(retries - 1)
                    return
            if tally.disagrees:
                self._dismiss_witness()
                await self._settle(*self._parties(second), tally.since or 0)
            self.unchecked.discard(answer.original)
            if self._witness is None:
                return

    async def _ask_witness(self, chunks: Sequence[Chunk], retries: int = _WITNESSES - 1) -> Computed:
        try:
            if self._witness is not None:
                return await self._witness.ask(chunks)
            if not (others := self._others({self._peer})):
                raise no_witness(self._hop.span, self._settings)
            self._witness = Witness(self._context, others, self._blocks, self._settings)
            self._tally = None
            self._samples = []
            self._nudged.clear()
            return await self._witness.ask([*self._checked, *chunks])
        except TepalsError:
            self._dismiss_witness()
            if not self.strict or not retries:
                raise
        await self._servers.refresh(anew=True)
        return await self._ask_witness(chunks, retries - 1)

    def _dismiss_witness(self) -> None:
        if self._witness is not None:
            self._witness.close()
            self._witness = None
        for nudged in self._nudged.values():
            nudged.close()

    def _parties(self, second: Computed) -> tuple[Computed, Computed]:
        """The hop's outputs for the samples, and the witness's."""
        outputs = [sample.claimed for sample in self._samples]
        claimed = Computed(frozenset({self._peer}), frozenset(self._record.precisions), outputs)
        return claimed, replace(second, outputs=[sample.second for sample in self._samples])

    async def _settle(self, claimed: Computed, second: Computed, since: int) -> None:
        """Finds out whether the hop or the witness is wrong, from a third server or else by computing here."""
        if self._hop.key_is_shared:
            # The server before it may have forwarded something other than what it showed the client.
            again = await self._recompute_on([self._record])
            if again is None or not (await self._compare(again, second)).disagrees:
                self._reputation.note_spoiled(self._peer)
                self.wrong_from = since
                return
        third = await self._recompute_on(self._others(claimed.peers | second.peers))
        if third is not None and await self._judge(claimed, second, third, since):
            return
        third = await self._recompute_here()
        if third is not None and await self._judge(claimed, second, third, since):
            return
        self._reputation.note_dispute(peers := [self._peer, *sorted(second.peers)], self._blocks)
        raise DisputeError(
            f"Servers {' and '.join(peers)} give different results for blocks {self._blocks}, from position {since} "
            "on, and no third can settle it. Set audit_download=True, start another server, or use blocked_servers",
            peers,
        )

    async def _judge(self, claimed: Computed, second: Computed, third: Computed, since: int) -> bool:
        """Records what a tie-breaker shows, and returns whether that settles it. The client's own always does."""
        try:
            hop_is_wrong = (await self._compare(claimed, third)).disagrees
            witness_is_wrong = (await self._compare(second, third)).disagrees
        except TepalsError as error:
            logger.debug("A tie-breaker failed: %s", error)
            return False
        # A third server that agrees with both clears both, unless it is too coarse to tell them apart.
        is_precise = tolerance(third.precisions) <= min(tolerance(each.precisions) for each in (claimed, second))
        if third.peers and hop_is_wrong == witness_is_wrong and (hop_is_wrong or not is_precise):
            return False
        for party, is_wrong in (claimed, hop_is_wrong), (second, witness_is_wrong):
            if is_wrong:
                self._reputation.note_wrong(party.peers)
            else:
                self._reputation.note_agreement(party.peers, self._blocks)
        if hop_is_wrong:
            self.wrong_from = since
        return True

    async def _recompute_on(self, records: Collection[ServerRecord]) -> Computed | None:
        if not records:
            return None
        try:
            with closing(Witness(self._context, records, self._blocks, self._settings)) as witness:
                computed = await witness.ask(self._checked)
        except TepalsError as error:
            logger.debug("A tie-breaker failed: %s", error)
            return None
        return replace(computed, outputs=computed.outputs[-len(self._samples) :])

    async def _recompute_here(self) -> Computed | None:
        if not self._settings.audit_download or self._context.adapter.digest:  # only servers have a hosted adapter
            return None
        logger.warning("Computing blocks %s here, to settle a disagreement between servers", self._blocks)
        try:
            return await self._compute_here(self._checked)
        except TepalsError as error:
            logger.warning("%s", error)
            return None

    async def _compute_here(self, chunks: Sequence[Chunk]) -> Computed:
        checkpoint = self._context.checkpoint

        def compute() -> Computed:
            if checkpoint.fingerprint != self._servers.model:
                raise CheckpointError(f"{checkpoint.source} no longer has the weights that the swarm serves")
            return compute_here(checkpoint, self._blocks, self._context.adapter.lora, chunks, len(self._samples))

        return await off_loop(compute)

    async def _recompute_nudged(self, reference: Computed, nudge: Nudge) -> Sequence[torch.Tensor]:
        """The outputs for the samples that whoever computed `reference` gives after a nudge."""
        if not reference.peers:
            return (await self._compute_here(nudge.apply(self._checked, self._blocks))).outputs
        if (key := (reference.peers, nudge)) not in self._nudged:
            self._nudged[key] = NudgedWitness(
                self._context, reference.records, self._blocks, self._settings, nudge, _SAMPLES
            )
        try:
            return (await self._nudged[key].catch_up(self._checked))[-len(self._samples) :]
        finally:
            # One tie can be in question all through a session, so the witness's first pair keep their KV caches.
            if nudge.seed or self._witness is None:
                self._nudged[key].close()

    def _others(self, parties: Collection[str]) -> list[ServerRecord]:
        """Servers, other than `parties`, that together can recompute the hop's blocks."""
        digest = self._context.adapter.digest
        records = [
            record
            for record in self._servers.records(self._settings)
            if record.peer not in parties
            and not self._reputation.is_banned(record.peer)
            and (not digest or digest in record.adapter_digests)
        ]
        own = self._servers.record(self._peer)
        enough = min(tolerance(own.precisions if own else ()), tolerance(["bfloat16"]))
        return most_precise_holders(records, self._blocks, enough)

    def _new_tally(self, ours: Collection[str], theirs: Collection[str]) -> Tally:
        wire = self._wire_precisions
        return Tally.between({*ours, *wire}, {*theirs, *wire}, self._context.has_experts)

    async def _compare(self, ours: Computed, reference: Computed) -> Tally:
        """A new tally of the samples. With experts, the reference is nudged until they agree or no nudge is left."""
        nudged: list[Sequence[torch.Tensor]] = []

        def count() -> Tally:
            tally = self._new_tally(ours.precisions, reference.precisions)
            for sample, *outputs in zip(self._samples, ours.outputs, reference.outputs, *nudged, strict=True):
                _count(tally, sample.chunk, *outputs)
            return tally

        tally = count()
        for nudge in nudges(tally.tolerance) if self._context.has_experts else ():
            if not tally.disagrees:
                break
            nudged.append(await self._recompute_nudged(reference, nudge))
            tally = count()
        return tally


def distances(inputs: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """The relative distance between two outputs, as [rows, length], over the last positions that both have.

    The scale is the norm of the input or of the smaller output, which one liar cannot inflate.
    """
    length = min(ours.shape[1], theirs.shape[1])
    inputs, ours, theirs = (each[:, each.shape[1] - length :].double() for each in (inputs, ours, theirs))
    scale = torch.maximum(inputs.norm(dim=2), torch.minimum(ours.norm(dim=2), theirs.norm(dim=2)))
    return torch.div((ours - theirs).norm(dim=2), scale.clamp(min=1e-30))


def unexplained(
    inputs: torch.Tensor, ours: torch.Tensor, reference: torch.Tensor, *nudged: torch.Tensor
) -> torch.Tensor:
    """Each token's distance from the reference, less the furthest that a nudge has moved the reference there."""
    apart = distances(inputs, ours, reference)
    if not nudged:
        return apart
    moved = torch.stack([distances(inputs, reference, each) for each in nudged]).amax(0)
    return (apart - moved[:, moved.shape[1] - apart.shape[1] :]).clamp(min=0)


def no_witness(span: RemoteSpan, settings: ClientConfig) -> TepalsError:
    """The error for a hop that must be audited, when no other server holds its blocks."""
    if not settings.strict_audit:
        return DisputeError(
            f"Server {span.peer_id} has disagreed with another, and no other holder of blocks {span.blocks} is there "
            "to check it. Start another server, or use blocked_servers",
            [span.peer_id],
        )
    return NoRouteError(f"strict_audit needs a second server of blocks {span.blocks}, and there is none", [span.blocks])


def _count(tally: Tally, chunk: Chunk, *outputs: torch.Tensor) -> None:
    """Adds the `unexplained` distance at each token of the chunk that is not padding."""
    apart = unexplained(chunk.inputs.hidden, *outputs)
    start = chunk.inputs.length - apart.shape[1]
    for attended, row in zip(chunk.inputs.attended()[:, start:].tolist(), apart.tolist(), strict=True):
        for nth in filter(attended.__getitem__, range(len(row))):
            tally.add(chunk.position + start + nth, row[nth])
