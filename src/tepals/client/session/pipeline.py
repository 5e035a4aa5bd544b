"""Drives a session's chunks round its route, and mends the route when a hop is lost.

There is one rule, for ordinary steps and replays alike: a hop is sent a chunk as soon as that chunk's states at the
hop's first block are known. A new hop is simply one that has the whole history still to do.
"""

import asyncio
import itertools
import math
import sys
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from tepals.client.config import ClientConfig
from tepals.client.session.hop import CHECK_SECONDS, Delivery, Hop
from tepals.client.session.replay_log import Chunk, History
from tepals.client.swarm.pinned_adapter import PinnedAdapter
from tepals.client.swarm.planner import Planner, describe
from tepals.client.swarm.servers import SwarmView
from tepals.core.blocks import Blocks
from tepals.core.limits import PAGE_TOKENS
from tepals.core.messages import Fault
from tepals.core.pages import pages_for
from tepals.core.retry import Attempts
from tepals.core.routing import RemoteSpan
from tepals.core.sanitize import short_peer

_QUIET_WAIT_SECONDS = 5.0


def format_route(route: Sequence[RemoteSpan]) -> str:
    return " → ".join(f"{span.blocks} on {short_peer(span.peer_id)}" for span in route)


@dataclass(eq=False)
class Errand:
    """A step on its way round."""

    chunks: Sequence[Chunk]
    settings: ClientConfig
    outputs: Future[list[torch.Tensor]] = field(default_factory=Future)  # the last block's, or each block's
    # These are known once it is back.
    route: Sequence[RemoteSpan] = ()
    seconds: float = 0.0
    travel_seconds: float = 0.0  # the part of them that the links took, as far as is known

    began: float = field(default_factory=time.monotonic)


class Ring:
    """Lives on the client's event loop, and only there is its history changed. Several errands may be under way."""

    def __init__(
        self,
        view: SwarmView,
        history: History,
        blocks: Blocks,
        adapter: PinnedAdapter,
        born: float,
        by_block: bool = False,
    ) -> None:
        """With `by_block` each block is a hop, so that the client sees the states between them all."""
        self.view, self._history, self._blocks, self._adapter, self._by_block = view, history, blocks, adapter, by_block
        self._born = born
        self._hops: list[Hop] = []  # in block order
        self._unfit: dict[str, Fault] = {}
        self._errands = deque[Errand]()
        # These three last until the oldest errand is back.
        self._planner: Planner | None = None
        self._replay: list[Chunk] | None = None
        self._mending: asyncio.Task[None] | None = None
        self._woken = False
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def route(self) -> list[RemoteSpan]:
        return [hop.span for hop in self._hops]

    def submit(self, errand: Errand) -> None:
        if not self._errands:
            self._history.rewind(errand.chunks[0].position)
        self._errands.append(errand)
        for hop in self._hops:
            hop.assign(errand.chunks)
        self._advance()

    def cancel(self) -> None:
        """Gives up the errands that are under way. Behind a replay they run on, as steps are not skipped singly."""
        if self._errands and self._replay is None and not self._mending:
            for hop in self._hops:
                hop.cancel()
            self._history.rewind(min(errand.chunks[0].position for errand in self._errands))
            self._end_errands(None)

    def close(self, error: BaseException | None = None) -> None:
        """The errands that are under way end with `error`. A later one starts on a new route."""
        hops, self._hops = self._hops, []
        for hop in hops:
            hop.close()
        self._end_errands(error)

    def _end_errands(self, error: BaseException | None) -> None:
        if self._mending is not None:
            self._mending.cancel()
        errands, self._errands = self._errands, deque()
        self._planner = self._replay = self._mending = None
        for errand in errands:
            with suppress(InvalidStateError):
                errand.outputs.cancel() if error is None else errand.outputs.set_exception(error)

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        """Does all that can be done now. It is called again whenever there is news."""
        self._woken = False
        try:
            while self._errands and self._mending is None:
                errand = self._errands[0]
                planner = self._planner = self._planner or self._new_planner(errand)
                self._review(planner)
                if sum(hop.span.end - hop.span.start for hop in self._hops) < len(self._blocks):
                    self._mending = asyncio.create_task(self._mend(planner))
                    return
                self._send(errand.settings)
                if not self._is_back(errand):
                    self._alarm = self._alarm or asyncio.get_running_loop().call_later(CHECK_SECONDS / 2, self._ring)
                    return
                self._finish(self._errands.popleft())
        except Exception as error:
            self.close(error)

    def _ring(self) -> None:
        self._alarm = None
        self._advance()

    def _new_planner(self, errand: Errand) -> Planner:
        last, attempts = errand.chunks[-1], Attempts(errand.settings, time.monotonic())
        tokens = last.inputs.rows * pages_for(last.end) * PAGE_TOKENS
        return Planner(self.view, errand.settings, attempts, tokens, last.end, self._unfit, adapter=self._adapter)

    def _is_back(self, errand: Errand) -> bool:
        return not any(errand.chunks[-1] in hop.flights for hop in self._hops)

    def _finish(self, errand: Errand) -> None:
        chunks, end = errand.chunks, self._blocks.end
        ends = range(self._blocks.start + 1, end + 1) if self._by_block else [end]
        outputs = [torch.cat([chunk.states[edge] for chunk in chunks], 1) for edge in ends]
        for chunk in chunks:
            del chunk.states[end]
        self._history.append(chunks)
        if self._errands:
            self._history.rewind(self._errands[0].chunks[0].position)
        # With a later errand under way, a hop's latest answer may be to that one.
        alone = self._replay is None and not self._errands
        self._learn(errand, timed=alone and chunks[0].inputs.length == len(chunks) == 1)
        self._planner = self._replay = None
        with suppress(InvalidStateError):  # its caller was interrupted
            errand.outputs.set_result(outputs)

    def _send(self, settings: ClientConfig) -> None:
        now = time.monotonic()
        for index, hop in enumerate(self._hops):
            for chunk, flight in hop.window():
                if hop.span.start not in chunk.states or flight.delivery in (Delivery.FORWARDED, Delivery.CARRIED):
                    continue
                # Each hop needs its own blocks' prompts, which only the client has.
                direct = settings.use_server_to_server and chunk.inputs.prompts is None
                onward = self._onward(index, chunk) if direct and flight.delivery is Delivery.UNSENT else []
                if not all(later.in_window(chunk) for later in onward):
                    break
                hop.send(chunk, onward, settings.compression)
            hop.watch(now, settings.request_timeout)

    def _onward(self, index: int, chunk: Chunk) -> list[Hop]:
        """The hops after `index` that can get this chunk straight from the one before."""
        onward = []
        for sender, hop in itertools.pairwise(self._hops[index:]):
            unsent = chunk in hop.flights and hop.flights[chunk].delivery is Delivery.UNSENT
            if not unsent or sender.peer == hop.peer or not self.view.are_linked(sender.peer, hop.peer):
                break
            onward.append(hop)
        return onward

    def _review(self, planner: Planner) -> None:
        """Acts on what the hops have heard, and drops those that cannot go on."""
        disturbed = False
        for sender, hop in zip([None, *self._hops], self._hops, strict=False):
            if hop.fault and hop.fault[0] is Fault.INVALID and hop.exposed:
                # The server before may have spoiled the step. Only a refusal of what we sent ourselves counts.
                hop.fault, hop.missed = (Fault.BUSY, hop.fault[1]), True
            if hop.missed and sender is not None:
                self.view.note_miss(sender.peer, hop.peer)
                disturbed = True
            if hop.leaving:
                self.view.note_leaving(hop.peer, planner.settings)
                if planner.has_room_elsewhere(hop.span.blocks):
                    hop.fail(Fault.EVICTED, "it is draining")
            if hop.queued:
                self.view.note_busy(hop.peer)
                if planner.has_room_elsewhere(hop.span.blocks):
                    hop.fail(Fault.EVICTED, "its cache is full")
                elif time.monotonic() - planner.attempts.began > _QUIET_WAIT_SECONDS:
                    planner.warn_once(f"Waiting for room in the cache of {describe(hop.span)}")
            if (record := self.view.record(hop.peer)) and not record.can_hold(planner.tokens, planner.length):
                hop.fail(Fault.EVICTED, "the session has outgrown its cache")
            hop.missed = False
            if hop.fault:
                self._blame(hop, *hop.fault, planner)
                disturbed = True
            elif disturbed:
                hop.stop_expecting()
        if disturbed:
            self._hops = [hop for hop in self._hops if not hop.fault]

    def _blame(self, hop: Hop, fault: Fault, reason: str, planner: Planner) -> None:
        if hop.answered_at > (planner.attempts.starved_since or math.inf):
            planner.attempts.starved_since = None
        planner.blame(hop.span, fault, reason)

    async def _mend(self, planner: Planner) -> None:
        """Fills the first gap in the route."""
        try:
            if self._replay is None:
                self._replay = self._compacted()
            for span, link in await planner.connect(self._blocks.gaps(span.blocks for span in self.route)[0]):
                for part in span.blocks.split(len(span.blocks) if self._by_block else 1):
                    hop = Hop(RemoteSpan(span.peer_id, part.start, part.end), self._blocks, link, self._wake)
                    hop.open(self.view.model, self._born, self._adapter)
                    self._add(hop, planner.settings)
                    hop.assign([*self._replay, *(chunk for errand in self._errands for chunk in errand.chunks)])
        except Exception as error:
            self._mending = None
            self.close(error)
            return
        self._show_route(planner.settings)
        self._mending = None
        self._advance()

    def _compacted(self) -> list[Chunk]:
        edges = {edge for span in self.route for edge in (span.start, span.end)}
        return self._history.compact((edges | {self._blocks.start}) - {self._blocks.end})

    def _add(self, hop: Hop, settings: ClientConfig, held: Sequence[Chunk] = ()) -> None:
        """It may start with some chunks `held` in its cache."""
        self._hops = sorted([*self._hops, hop], key=lambda hop: hop.span.start)

    def _show_route(self, settings: ClientConfig) -> None:
        if settings.show_route:
            print(f"Route: {format_route(self.route)}", file=sys.stderr)

    def _learn(self, errand: Errand, timed: bool) -> None:
        """Every server's copy of its output tells the client when that hop was done."""
        errand.route, errand.seconds = self.route, time.monotonic() - errand.began
        errand.travel_seconds = self.view.travel_seconds(errand.route, errand.settings.use_server_to_server)
        previous, began = None, errand.began
        for hop in self._hops:
            if not hop.leaving:
                self.view.note_success(hop.peer)
            if timed:
                self.view.note_step(hop.peer, previous, hop.answered_at - began, hop.span.end - hop.span.start)
            previous, began = hop.peer, hop.answered_at
