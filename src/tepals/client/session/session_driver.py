"""The ring of a user's session: it may start from a parked prefix, is audited, and is parked when it ends."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from tepals.client.audit.audit import Audit, no_witness
from tepals.client.audit.witness import Subject
from tepals.client.config import ClientConfig
from tepals.client.session.hop import Hop
from tepals.client.session.pipeline import Errand, Ring
from tepals.client.session.prefix_cache import LEAST_TOKENS, Kind, Parked, Prefixes, is_plain
from tepals.client.session.replay_log import Chunk, History
from tepals.client.swarm.planner import Planner
from tepals.core.blocks import Blocks
from tepals.core.limits import PAGE_TOKENS
from tepals.core.routing import RemoteSpan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WrongAnswer:
    """Outputs that the caller was given, and that rest on a wrong result."""

    span: RemoteSpan
    positions: range  # in the session. The token that follows each was chosen from it
    banned: bool  # False if the fault may lie with the server before it


@dataclass(frozen=True, kw_only=True)
class Terms:
    subject: Subject
    blocks: Blocks
    by_block: bool
    prefixes: Prefixes | None  # None for a family whose caches cannot be shared
    scope: str
    wrong_answers: list[WrongAnswer]  # the session's, to add to


class SessionRing(Ring):
    def __init__(self, history: History, terms: Terms) -> None:
        subject = terms.subject
        super().__init__(subject.view, history, terms.blocks, subject.adapter, subject.born, terms.by_block)
        self._terms = terms
        self._kind: Kind | None = None  # None if it is not to be parked
        self._used: set[RemoteSpan] = set()  # every hop on whose work the history's states rest
        self._audits: list[Audit] = []
        self._error: Exception | None = None  # an audit's. Every later errand raises it, as drafts' errors go unseen
        self._is_strict = False  # whether all that the history holds has been audited

    def submit(self, errand: Errand) -> None:
        kind = Kind(self._terms.scope, self._blocks, errand.settings.compression, errand.settings.strict_audit)
        if kind.strict and not self._is_strict and not self._errands:
            self.close()
            self._history.forget_after(self._blocks.start)
            self._used, self._is_strict = set(), True
        self._is_strict &= kind.strict
        if kind != self._kind or not errand.settings.prefix_cache:
            self._kind = None
        is_first = not self._used and not self._errands and errand.chunks[0].position == 0
        # Only a caller that wants just the last outputs can do without the others.
        if is_first and errand.chunks[-1].keep and errand.settings.prefix_cache and self._terms.prefixes:
            self._kind = kind
            if all(map(is_plain, errand.chunks)):
                self._resume(errand, kind, self._terms.prefixes)
        super().submit(errand)

    def leave(self) -> None:
        self.cancel()
        prefixes = self._terms.prefixes
        is_whole = self._hops and not self._error and not any(hop.fault or hop.flights for hop in self._hops)
        if prefixes and self._kind and is_whole and not self._errands and self._history.end >= LEAST_TOKENS:
            chunks = [chunk.between(0, chunk.inputs.length) for chunk in self._compacted()]
            if all(map(is_plain, chunks)):
                prefixes.add(Parked(self._kind, self._adapter, self._hops, chunks, frozenset(self._used)))
                self._hops = []
        self.close()

    def _resume(self, errand: Errand, kind: Kind, prefixes: Prefixes) -> None:
        view, chunks = self.view, errand.chunks
        well = {record.peer for record in view.records(errand.settings)} - view.banned()
        if (found := prefixes.best(kind, self._adapter, chunks, well)) is None:
            return
        parked, unwanted = found[0], chunks[-1].end - sum(chunk.keep or 0 for chunk in chunks)
        if not (shared := min(found[1], unwanted - unwanted % PAGE_TOKENS)):
            return
        held = [chunk.between(0, shared - chunk.position) for chunk in parked.chunks if chunk.position < shared]
        errand.chunks = [
            each.between(max(0, shared - each.position), each.inputs.length) for each in chunks if each.end > shared
        ]
        self._history.rewind(0)
        self._history.append(held)
        self._used |= set(parked.used)
        for hop in parked.hops:
            self._add(hop.fork(view.model, self._born, self._adapter, self._wake), errand.settings, held)
        self._show_route(errand.settings)

    def _add(self, hop: Hop, settings: ClientConfig, held: Sequence[Chunk] = ()) -> None:
        super()._add(hop, settings)
        self._used.add(hop.span)
        strict = settings.strict_audit or self.view.is_disputed(hop.peer, hop.span.blocks)
        if strict or self.view.is_due_for_audit(hop.peer, settings.audit_rate):
            audit = Audit(self._terms.subject, hop, settings, strict, self._heed_audits)
            if audit.start(held):
                self._audits.append(audit)
            elif strict:
                self._error = no_witness(hop, settings)

    def _is_back(self, errand: Errand) -> bool:
        checking = any(audit.strict and not audit.unchecked.isdisjoint(errand.chunks) for audit in self._audits)
        return not checking and super()._is_back(errand)

    def _review(self, planner: Planner) -> None:
        if self._error is not None:
            raise self._error
        self._redo_wrong_servers()
        super()._review(planner)

    def _heed_audits(self) -> None:
        """The session may have ended by now. Its caller is told all the same."""
        for audit in [audit for audit in self._audits if audit.has_ended]:
            self._audits.remove(audit)
            self._error = self._error or audit.error
            if audit.spoiled_from is not None and audit.hop.span in self._used:
                self._redo(audit.hop.span, audit.spoiled_from)
        self._wake()

    def _redo_wrong_servers(self) -> None:
        for span in sorted(
            (each for each in self._used if self.view.is_wrong(each.peer_id)), key=lambda each: each.start
        ):
            if span in self._used:
                self._redo(span, 0)

    def _redo(self, wrong: RemoteSpan, since: int) -> None:
        """Gives up every hop that was fed from `wrong`, and all that they computed."""
        report = WrongAnswer(wrong, range(since, max(since, self._history.end)), self.view.is_wrong(wrong.peer_id))
        self._terms.wrong_answers.append(report)
        logger.warning(
            "Server %s gave wrong results for blocks %s%s. %s",
            *(wrong.peer_id, wrong.blocks, ", and is banned" if report.banned else ", or was passed wrong inputs"),
            f"The outputs at positions {since} to {report.positions[-1]} are affected"
            if report.positions
            else "None was used",
        )
        if self._mending is not None:
            self._mending.cancel()
            self._mending = None
        for hop in self._hops:
            if hop.span.end > wrong.start:
                hop.close()
        self._hops = [hop for hop in self._hops if hop.span.end <= wrong.start]
        sound = self._hops[-1].span.end if self._hops else self._blocks.start
        self._used, self._kind = {span for span in self._used if span.start < sound and span != wrong}, None
        self._history.forget_after(sound)
        for chunk in [*(self._replay or ()), *(chunk for errand in self._errands for chunk in errand.chunks)]:
            chunk.forget_after(sound)
        if self._terms.prefixes is not None:
            self._terms.prefixes.forget(wrong.peer_id)
