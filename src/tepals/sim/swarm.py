"""The simulation's loop. In each tick volunteers join, choose spans, download, move and leave; a client then routes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from tepals.core.blocks import Blocks
from tepals.core.limits import MAX_NEXT_SERVERS
from tepals.core.placement import USUAL_QUALITY, Placement
from tepals.core.records import CHOOSING, JOINING, ONLINE, ServerRecord
from tepals.core.routing import HOP_SECONDS, Candidate, fastest_route
from tepals.sim.world import TICK_SECONDS, World

_LOAD_SECONDS = 30.0
_MOVES_A_TICK = 2  # servers move one at a time, and check twice a minute
_TICKS_A_ROUTE = 10


class Sample(NamedTuple):
    """The swarm's state after one tick."""

    time: float
    online: int
    capacity: float  # tokens a second through the weakest block. 0 means that the model does not work
    bound: float  # the same, if the online servers' work could be spread perfectly
    speed: float | None  # of one client, in tokens a second, when it was looked at
    moves: int


@dataclass
class _Volunteer:
    peer: str
    kind: str
    region: int
    switches_at: float
    record: ServerRecord | None = None  # None while it is off
    ready_at: float = 0.0
    on_disk: set[int] = field(default_factory=set)


class Simulation:
    def __init__(self, world: World) -> None:
        self._world = world
        self._rng = Random(world.seed)
        self._now = 0.0
        self._clients = Random(world.seed)  # a separate generator, so that sampling routes does not change the run
        kinds = [kind for kind, count in world.servers.items() if world.span_length(kind) for _ in range(count)]
        self._rng.shuffle(kinds)
        self._volunteers = {
            f"v{nth:06}": _Volunteer(f"v{nth:06}", kind, self._rng.randrange(world.regions), self._first_arrival())
            for nth, kind in enumerate(kinds)
        }
        self._is_settled = False

    @property
    def records(self) -> list[ServerRecord]:
        return [volunteer.record for volunteer in self._volunteers.values() if volunteer.record]

    def run(self) -> Iterator[Sample]:
        for tick in range(self._world.ticks):
            yield self.tick(routes=tick % _TICKS_A_ROUTE == 0)

    def tick(self, routes: bool = False) -> Sample:
        self._now += TICK_SECONDS
        for volunteer in self._volunteers.values():
            if volunteer.switches_at <= self._now:
                self.switch(volunteer.peer)
            elif volunteer.record and volunteer.record.state == JOINING and volunteer.ready_at <= self._now:
                speed = self._world.throughput(volunteer.kind)  # it is measured only once the blocks are loaded
                volunteer.record = replace(volunteer.record, state=ONLINE, throughput=speed)
                self._is_settled = False
                volunteer.on_disk.update(volunteer.record.blocks.indices)
        moves = 0
        if not self._is_settled:
            for peer, span in list(self._placement().choices()):
                self._take(peer, span)
            while moves < _MOVES_A_TICK and self._move_one():
                moves += 1
            self._is_settled = not moves
            self._capacity = self._placement().capacity(ONLINE)
        capacity = min(self._capacity)
        online = [record for record in self.records if record.state == ONLINE]
        seen = self._speed(online) if routes and capacity else None
        return Sample(self._now, len(online), capacity, sum(self._capacity) / len(self._capacity), seen, moves)

    def switch(self, peer: str) -> None:
        """Turns a volunteer's machine on or off."""
        world = self._world
        volunteer = self._volunteers[peer]
        self._is_settled = False
        mean = world.downtime if volunteer.record else world.uptime
        volunteer.switches_at = self._now + self._rng.expovariate(1 / mean) if world.uptime else math.inf
        volunteer.record = None if volunteer.record else self._new_record(volunteer)

    def _first_arrival(self) -> float:
        world = self._world
        is_off = world.uptime and self._rng.random() < world.downtime / (world.uptime + world.downtime)
        return self._rng.expovariate(1 / world.downtime) if is_off else 0.0

    def _new_record(self, volunteer: _Volunteer) -> ServerRecord:
        return ServerRecord(
            peer=volunteer.peer,
            issued=self._now,
            expires=math.inf,
            state=CHOOSING,
            version="",
            model="",
            model_name="",
            model_blocks=self._world.model_blocks,
            start=0,
            end=self._world.span_length(volunteer.kind),
            movable=True,
            dtype="",
            device=volunteer.kind,
            narrow=True,
            network_throughput=self._world.upload_seconds and 1 / (2 * self._world.upload_seconds),
        )

    def _placement(self) -> Placement:
        return Placement(self.records, self._world.model_blocks)

    def _take(self, peer: str, span: Blocks) -> None:
        world = self._world
        volunteer = self._volunteers[peer]
        assert volunteer.record is not None
        volunteer.record = replace(volunteer.record, state=JOINING, start=span.start, end=span.end)
        missing = len(set(span.indices) - volunteer.on_disk)
        volunteer.ready_at = self._now + _LOAD_SECONDS + missing * world.block_bytes / world.download

    def _move_one(self) -> bool:
        placement = self._placement()
        # Servers with the same span and device would decide alike, so one of each is asked.
        for record in {(each.start, each.device): each for each in placement.records if each.state == ONLINE}.values():
            if span := placement.better_span(record, USUAL_QUALITY):
                self._take(record.peer, span)
                return True
        return False

    def _speed(self, online: list[ServerRecord]) -> float:
        """One client's tokens a second. Its route is chosen from the records, and timed on the world's true links."""
        world = self._world
        home = self._clients.randrange(world.regions)
        region = {record.peer: self._volunteers[record.peer].region for record in online}
        fastest = sorted(online, key=lambda record: -record.throughput)
        successors = {
            end: [record.peer for record in fastest if record.start <= end < record.end][:MAX_NEXT_SERVERS]
            for end in {record.end for record in online}
        }
        candidates = [
            Candidate.announced(
                replace(
                    each, next_rtts={peer: world.rtt(region[each.peer], region[peer]) for peer in successors[each.end]}
                ),
                world.rtt(home, region[each.peer]),
            )
            for each in online
        ]
        route = fastest_route(candidates, Blocks(0, world.model_blocks), self._clients)
        stops = [home, *(region[span.peer_id] for span in route), home]
        work = (len(span.blocks) / world.throughput(self._volunteers[span.peer_id].kind) for span in route)
        travel = (world.rtt(*link) / 2 + world.upload_seconds for link in pairwise(stops))
        return 1 / (sum(work) + len(route) * HOP_SECONDS + sum(travel))
