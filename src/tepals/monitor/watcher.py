"""Reads the directory, and keeps probing every server in it."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Self

from tepals.core.errors import NetworkError
from tepals.core.records import OFFLINE, ServerRecord
from tepals.core.retry import doubling
from tepals.monitor.probe import Probe, explain
from tepals.monitor.sightings import Sighting, Snapshot, claim_of
from tepals.net.dialer import Dialer
from tepals.net.node import Node

MAX_SERVERS = 16384
_DIALS = 64  # at once, for newcomers and again for retries, so that the dead do not hold up the living
_PROBE_SECONDS = 5.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0
_FIRST_LOOK_SECONDS = 12.0
_RECOVERY_SECONDS = 6.0
_SMOOTHING = 0.3


@dataclass
class _Watch:
    seen: Sighting
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)

    async def rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wake.wait()
        self.wake.clear()


class Watcher:
    def __init__(self, node: Node, period: float) -> None:
        self.changed = asyncio.Event()  # some server's state has
        self._node, self._period = node, period
        self._dialer = Dialer(node, max_links=2 * MAX_SERVERS)
        self._watches: dict[str, _Watch] = {}
        self._bootstrap_up = [False] * len(node.config.initial_peers)
        self._first_dials, self._redials = asyncio.Semaphore(_DIALS), asyncio.Semaphore(_DIALS)

    async def __aenter__(self) -> Self:
        """Returns once it has a first picture."""
        await asyncio.gather(self._read(), self._greet())
        deadline = time.monotonic() + _FIRST_LOOK_SECONDS
        while time.monotonic() < deadline and not all(watch.seen.probed for watch in self._watches.values()):
            await asyncio.sleep(0.05)
        self._loops = [asyncio.create_task(self._repeat(job)) for job in (self._read, self._greet)]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in [*self._loops, *(watch.task for watch in self._watches.values())]:
            task.cancel()
        await self._dialer.close()

    def snapshot(self) -> Snapshot:
        now = time.time()
        sightings = [watch.seen for watch in self._watches.values() if watch.seen.record.expires > now]
        recovering = time.monotonic() - self._node.running_since < _RECOVERY_SECONDS
        return Snapshot(taken_at=now, sightings=sightings, bootstrap_up=self._bootstrap_up, is_recovering=recovering)

    async def reach(self, peer: str) -> str | None:
        """Tries any peer now. Returns the problem, if there is one."""
        try:
            await (await self._dialer.link(peer)).ping()
        except NetworkError as error:
            return explain(error)
        return None

    async def _repeat(self, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(self._period)
            await job()

    async def _greet(self) -> None:
        problems = await asyncio.gather(*map(self._node.greet, self._node.config.initial_peers))
        self._bootstrap_up = [problem is None for problem in problems]

    async def _read(self) -> None:
        await self._node.read_directory(self._on_record)
        now = time.time()
        for peer in [peer for peer, watch in self._watches.items() if watch.seen.record.expires <= now]:
            self._watches.pop(peer).task.cancel()

    def _on_record(self, record: ServerRecord) -> None:
        if (watch := self._watches.get(record.peer)) is None:
            if len(self._watches) < MAX_SERVERS:
                watch = self._watches[record.peer] = _Watch(Sighting(record))
                watch.task = asyncio.create_task(self._keep_probing(watch))
        elif record.issued > watch.seen.record.issued:
            # A server that announces itself is alive, so one that has failed gets another try at once.
            if watch.seen.problem or claim_of(record) != claim_of(watch.seen.record):
                watch.wake.set()
            self._update(watch, replace(watch.seen, record=record))

    async def _keep_probing(self, watch: _Watch) -> None:
        failures = 0
        while True:
            record = watch.seen.record
            try:
                async with self._redials if failures > 1 else self._first_dials:
                    link = await self._dialer.link(record.peer)
                with closing(Probe(link, watch.wake)) as probe:
                    while True:
                        record = watch.seen.record
                        rtt, failures = await probe.check(record), 0
                        rtt += (1 - _SMOOTHING) * ((watch.seen.rtt or rtt) - rtt)
                        self._update(watch, Sighting(watch.seen.record, rtt, None, claim_of(record)))
                        await watch.rest(_PROBE_SECONDS * random.uniform(0.7, 1.3))  # probes in step would queue
            except NetworkError as error:
                self._update(watch, replace(watch.seen, problem=explain(error), probed=claim_of(record)))
            pause = doubling(_FIRST_RETRY_SECONDS, failures, _LAST_RETRY_SECONDS)
            await asyncio.sleep(_FIRST_RETRY_SECONDS)  # a peer that hangs up at once must not make us spin
            await watch.rest(_LAST_RETRY_SECONDS if watch.seen.record.state == OFFLINE else pause)
            failures += 1

    def _update(self, watch: _Watch, seen: Sighting) -> None:
        if seen.state != watch.seen.state or not watch.seen.probed:
            self.changed.set()
        watch.seen = seen
