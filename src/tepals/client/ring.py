"""Drives a session's chunks round its route, and mends the route when a hop is lost.

There is one rule, for ordinary steps and replays alike: a hop is sent a chunk as soon as that chunk's states at the
hop's first block are known. A new hop is simply one that has the whole history still to do.
"""

import asyncio
import itertools
import math
import sys
import time
from collections.abc import Sequence

from tepals.client.adapters import Chosen
from tepals.client.config import ClientConfig
from tepals.client.history import Chunk, History
from tepals.client.hop import CHECK_SECONDS, Delivery, Hop
from tepals.client.planner import Planner, describe
from tepals.client.view import SwarmView
from tepals.core.blocks import Blocks
from tepals.core.limits import PAGE_TOKENS
from tepals.core.messages import Fault
from tepals.core.pages import pages_for
from tepals.core.retry import Attempts
from tepals.core.routing import RemoteSpan
from tepals.core.text import short_peer

_QUIET_WAIT_SECONDS = 5.0


def format_route(route: Sequence[RemoteSpan]) -> str:
    return " → ".join(f"{span.blocks} on {short_peer(span.peer_id)}" for span in route)


class Ring:
    """Lives on the client's event loop. Between runs nothing is in flight."""

    def __init__(self, view: SwarmView, blocks: Blocks, adapter: Chosen, by_block: bool) -> None:
        """With `by_block` each block is a hop, so that the client sees the states between them all."""
        self.view, self._blocks, self._adapter, self._by_block = view, blocks, adapter, by_block
        self._born = time.time()
        self._hops: list[Hop] = []  # in block order
        self._unfit: dict[str, Fault] = {}
        self._news = asyncio.Event()

    @property
    def route(self) -> list[RemoteSpan]:
        return [hop.span for hop in self._hops]

    def close(self) -> None:
        hops, self._hops = self._hops, []
        for hop in hops:
            hop.close()

    async def run(self, history: History, chunks: Sequence[Chunk], settings: ClientConfig) -> None:
        """Returns when every chunk has its states at the end of the route. An error closes the ring."""
        began = time.monotonic()
        tokens = chunks[-1].inputs.rows * pages_for(chunks[-1].end) * PAGE_TOKENS
        planner = Planner(
            self.view, settings, Attempts(settings, began), tokens, chunks[-1].end, self._unfit, adapter=self._adapter
        )
        replay: list[Chunk] | None = None
        try:
            for hop in self._hops:
                hop.assign(chunks)
            while True:
                self._news.clear()
                self._review(planner)
                if gaps := self._blocks.gaps(hop.span.blocks for hop in self._hops):
                    if replay is None:
                        edges = {edge for span in self.route for edge in (span.start, span.end)}
                        replay = history.compact((edges | {self._blocks.start}) - {self._blocks.end})
                    await self._fill(gaps[0], [*replay, *chunks], planner)
                elif any(hop.flights for hop in self._hops):
                    self._send(settings)
                    await self._wait()
                else:
                    break
        except BaseException:
            self.close()
            raise
        self._learn(began, timed=replay is None and chunks[0].inputs.length == len(chunks) == 1)

    async def _wait(self) -> None:
        alarm = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._news.set)
        try:
            await self._news.wait()
        finally:
            alarm.cancel()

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
                hop.send(chunk, self._blocks, onward)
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

    async def _fill(self, gap: Blocks, chunks: Sequence[Chunk], planner: Planner) -> None:
        for span, link in await planner.connect(gap):
            for part in span.blocks.split(len(span.blocks) if self._by_block else 1):
                hop = Hop(RemoteSpan(span.peer_id, part.start, part.end), link, self._news.set)
                hop.open(self.view.model, self._born, self._adapter)
                hop.assign(chunks)
                self._hops = sorted([*self._hops, hop], key=lambda hop: hop.span.start)
        if planner.settings.show_route:
            print(f"Route: {format_route(self.route)}", file=sys.stderr)

    def _learn(self, began: float, timed: bool) -> None:
        """Every server's copy of its output tells the client when that hop was done."""
        previous = None
        for hop in self._hops:
            if not hop.leaving:
                self.view.note_success(hop.peer)
            if timed:
                self.view.note_step(hop.peer, previous, hop.answered_at - began, len(hop.span.blocks))
            previous, began = hop.peer, hop.answered_at
