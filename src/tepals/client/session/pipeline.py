"""A session's pipeline: its hops, the steps that are on their way through them, and its replay log.

This is a state machine with no I/O and no clock. `driver.py` tells it what has happened, calls `advance`, and carries
out the events that come back. `hop.py` has the theory.

There is one rule, for ordinary steps and replays alike: a hop is sent a chunk as soon as that chunk's states at the
hop's first block are known. So the chunks of a long prompt are at all the servers at once.

Invariants
----------
1. Hops are in block order and do not overlap. Nothing is sent while there is a gap between them.
2. Every hop has been assigned the log and then each step in `steps`, in order, or something that amounts to them.
3. The log holds just the steps that were committed, cut back to where the oldest step in `steps` begins. Each of its
   chunks has, or is about to be given by a replay, the states that enter each hop.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from tepals.client.config import ClientConfig
from tepals.client.session.hop import Delivery, Hop, HopState
from tepals.client.session.replay_log import Chunk, ReplayLog
from tepals.core.blocks import Blocks
from tepals.core.frames import Frame
from tepals.core.messages import Fault
from tepals.core.routing import RemoteSpan


class Send(NamedTuple):
    hop: Hop
    frame: Frame


class Answered(NamedTuple):
    hop: Hop
    chunk: Chunk
    output: torch.Tensor


class ForwardFailed(NamedTuple):
    """What one server was to forward to another did not arrive, or not intact."""

    sender: str
    receiver: str


class Lost(NamedTuple):
    """The hop has been taken out of the route."""

    hop: Hop
    fault: Fault
    reason: str


class Gap(NamedTuple):
    """Nothing more will happen until `start_replay` and `add` have filled these blocks."""

    blocks: Blocks


Event = Send | Answered | ForwardFailed | Lost | Gap
CanForward = Callable[[str, str], bool]  # whether the first server's outputs are likely to reach the second


class Pipeline:
    def __init__(self, log: ReplayLog, blocks: Blocks, by_block: bool = False) -> None:
        """With `by_block` each block must be a hop of its own, and `commit` returns the output of each."""
        self.log = log
        self.blocks = blocks
        self.by_block = by_block
        self.hops: list[Hop] = []
        self.steps = deque[Sequence[Chunk]]()  # that are not yet committed, oldest first
        self.contributors: set[RemoteSpan] = set()  # every hop, past or present, on whose work the log rests
        self._replay: list[Chunk] | None = None  # what new hops are fed first, until the oldest step is committed

    @property
    def route(self) -> list[RemoteSpan]:
        return [hop.span for hop in self.hops]

    @property
    def is_whole(self) -> bool:
        return sum(hop.span.end - hop.span.start for hop in self.hops) == len(self.blocks)

    @property
    def is_replaying(self) -> bool:
        return self._replay is not None

    @property
    def can_commit(self) -> bool:
        """Whether every hop has answered the whole of the oldest step."""
        return bool(self.steps) and self.is_whole and not any(self.steps[0][-1] in hop.pending for hop in self.hops)

    @property
    def can_cancel(self) -> bool:
        """Cancel drops all earlier chunks, which would include a replay, and a server cannot undo a reordering."""
        reorders = any(step[0].order is not None for step in self.steps)
        return bool(self.steps) and self.is_whole and not self.is_replaying and not reorders

    def submit(self, step: Sequence[Chunk]) -> None:
        """The step may begin anywhere up to the end of the one before. An earlier position is a rewind."""
        if not self.steps:
            self.log.rewind(step[0].position)
        self.steps.append(step)
        for hop in self.hops:
            hop.assign(step)

    def advance(self, now: float, settings: ClientConfig, can_forward: CanForward) -> list[Event]:
        """Does all that can be done now. Call it after any change, and now and then while a step is under way."""
        events: list[Event] = [Answered(hop, *answer) for hop in self.hops for answer in hop.take_outputs()]
        events += self._drop_lost_hops()
        if not self.is_whole:
            return [*events, Gap(self.blocks.gaps(hop.span.blocks for hop in self.hops)[0])]
        for index, hop in enumerate(self.hops):
            events += self._feed(index, settings, can_forward)
            if check := hop.watch(now, settings.request_timeout):
                events.append(Send(hop, check))
        return events

    def commit(self) -> list[list[torch.Tensor]]:
        """Logs the oldest step. Returns its chunks' outputs from the last block, or `by_block` from each."""
        step = self.steps.popleft()
        edges = range(self.blocks.start + 1, self.blocks.end + 1) if self.by_block else [self.blocks.end]
        outputs = [[chunk.states[edge] for chunk in step] for edge in edges]
        for chunk in step:
            del chunk.states[self.blocks.end]  # no hop is ever fed these
        self.log.append(step)
        if self.steps:
            self.log.rewind(self.steps[0][0].position)
        self._replay = None
        return outputs

    def cancel(self) -> list[Send]:
        """Gives up all uncommitted steps, if `can_cancel`. The next must begin no later than the earliest of them."""
        self.log.rewind(min(step[0].position for step in self.steps))
        self.steps.clear()
        return [Send(hop, hop.cancel()) for hop in self.hops if hop.pending]

    def compacted_log(self) -> list[Chunk]:
        """The log as a replay would feed it. This changes nothing, so it can run in another thread."""
        edges = {self.blocks.start, *(edge for hop in self.hops for edge in (hop.span.start, hop.span.end))}
        return self.log.compacted(edges - {self.blocks.end})

    def start_replay(self, compacted_log: list[Chunk]) -> None:
        """Call this at a `Gap`, unless `is_replaying`."""
        self.log.replace(compacted_log)
        self._replay = compacted_log

    def add(self, hop: Hop) -> None:
        """Puts a new hop, with an empty cache, into a gap."""
        assert self._replay is not None
        hop.assign(itertools.chain(self._replay, *self.steps))
        self.hops = sorted([*self.hops, hop], key=lambda hop: hop.span.start)
        self.contributors.add(hop.span)

    def resume(self, hops: Sequence[Hop], cached: Sequence[Chunk], contributors: frozenset[RemoteSpan]) -> None:
        """Starts an unused pipeline on a whole route whose caches already begin with the chunks `cached`."""
        self.log.replace(cached)
        self.hops = list(hops)
        self.contributors |= contributors

    def distrust(self, block: int) -> list[Hop]:
        """Forgets all that was computed in `block` or after it. Returns the hops that this removes."""
        removed = [hop for hop in self.hops if hop.span.end > block]
        self.hops = [hop for hop in self.hops if hop not in removed]
        trusted_to = self.hops[-1].span.end if self.hops else self.blocks.start
        self.contributors = {span for span in self.contributors if span.start < trusted_to}
        for chunk in itertools.chain(self.log, *self.steps):
            chunk.forget_after(trusted_to)
        return removed

    def reset(self) -> list[Hop]:
        """Gives up the uncommitted steps and the route, and returns its hops. The log stays."""
        hops, self.hops = self.hops, []
        self.steps.clear()
        self._replay = None
        return hops

    def _drop_lost_hops(self) -> Iterator[Event]:
        """After a lost hop or a missed chunk, no later hop can count on what was to be forwarded."""
        disturbed = False
        for before, hop in zip([None, *self.hops], self.hops, strict=False):
            fault, reason = hop.loss
            # The server before may have spoiled the step, so only a refusal of what the client sent counts as such.
            spoiled = hop.state is HopState.LOST and fault is Fault.INVALID and hop.key_is_shared
            missed = next(iter(hop.pending.values()), None) is Delivery.MISSED
            if before and (spoiled or missed):
                yield ForwardFailed(before.span.peer_id, hop.span.peer_id)
            if hop.state is HopState.LOST:
                yield Lost(hop, Fault.BUSY if spoiled else fault, reason)
            if disturbed := disturbed or missed or hop.state is HopState.LOST:
                hop.stop_expecting()
        if disturbed:
            self.hops = [hop for hop in self.hops if hop.state is not HopState.LOST]

    def _feed(self, index: int, settings: ClientConfig, can_forward: CanForward) -> Iterator[Send]:
        hop = self.hops[index]
        for chunk in hop.sendable():
            delivery = hop.pending[chunk]
            if delivery not in (Delivery.UNSENT, Delivery.TO_CARRY) or hop.span.start not in chunk.states:
                continue
            # A server drops a chunk that it has seen, without forwarding it. And only the client has a hop's prompts.
            forwards = settings.use_server_to_server and delivery is Delivery.UNSENT and chunk.inputs.prompts is None
            onward = self._onward(index, chunk, can_forward) if forwards else []
            if not all(chunk in later.sendable() for later in onward):
                return
            yield Send(hop, hop.send(chunk, onward, settings.compression))

    def _onward(self, index: int, chunk: Chunk, can_forward: CanForward) -> list[Hop]:
        """The hops after `index` that can each get the chunk straight from the one before."""
        onward = []
        for before, hop in itertools.pairwise(self.hops[index:]):
            sender, receiver = before.span.peer_id, hop.span.peer_id
            if hop.pending.get(chunk) is not Delivery.UNSENT or sender == receiver or not can_forward(sender, receiver):
                break
            onward.append(hop)
        return onward
