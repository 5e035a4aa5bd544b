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
from tepals.monitor.observations import Observation, Snapshot, claim_of
from tepals.monitor.probe import Probe, explain
from tepals.net.dialer import Dialer
from tepals.net.node import Node

MAX_SERVERS = 16384
_DIALS = 64  # at once. First dials and retries each have this many, so that dead servers do not delay live ones
_PROBE_SECONDS = 5.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0
_FIRST_PROBES_SECONDS = 12.0
_RECOVERY_SECONDS = 6.0
_SMOOTHING = 0.3  # a new round-trip time's weight in the moving average


@dataclass
class _WatchedServer:
    seen: Observation
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)

    async def rest(self, seconds: float) -> None:
        """Sleeps for `seconds`, or until woken."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wake.wait()
        self.wake.clear()


class Watcher:
    """Keeps an observation of each server up to date, with one probing task for each."""

    def __init__(self, node: Node, period: float) -> None:
        self.changed = asyncio.Event()  # set when any server's state changes
        self._node = node
        self._period = period
        self._dialer = Dialer(node, max_links=2 * MAX_SERVERS)
        self._watches: dict[str, _WatchedServer] = {}
        self._bootstrap_up = [False] * len(node.config.initial_peers)
        self._first_dials, self._redials = asyncio.Semaphore(_DIALS), asyncio.Semaphore(_DIALS)

    async def __aenter__(self) -> Self:
        """Starts watching. Returns once every server has been probed, or after a time limit."""
        await asyncio.gather(self._read(), self._check_initial_peers())
        deadline = time.monotonic() + _FIRST_PROBES_SECONDS
        while time.monotonic() < deadline and not all(watch.seen.probed for watch in self._watches.values()):
            await asyncio.sleep(0.05)
        self._loops = [asyncio.create_task(self._repeat(job)) for job in (self._read, self._check_initial_peers)]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in [*self._loops, *(watch.task for watch in self._watches.values())]:
            task.cancel()
        await self._dialer.close()

    def snapshot(self) -> Snapshot:
        now = time.time()
        observations = [watch.seen for watch in self._watches.values() if watch.seen.record.expires > now]
        recovering = time.monotonic() - self._node.running_since < _RECOVERY_SECONDS
        return Snapshot(
            taken_at=now, observations=observations, bootstrap_up=self._bootstrap_up, is_recovering=recovering
        )

    async def reach(self, peer: str) -> str | None:
        """Dials and pings any peer. Returns the problem, if there is one."""
        try:
            await (await self._dialer.link(peer)).ping()
        except NetworkError as error:
            return explain(error)
        return None

    async def _repeat(self, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(self._period)
            await job()

    async def _check_initial_peers(self) -> None:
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
                watch = self._watches[record.peer] = _WatchedServer(Observation(record))
                watch.task = asyncio.create_task(self._keep_probing(watch))
        elif record.issued > watch.seen.record.issued:
            # A server that announces itself is alive, so one that has failed gets another try at once.
            if watch.seen.problem or claim_of(record) != claim_of(watch.seen.record):
                watch.wake.set()
            self._update(watch, replace(watch.seen, record=record))

    async def _keep_probing(self, watch: _WatchedServer) -> None:
        failures = 0
        while True:
            record = watch.seen.record
            try:
                async with self._redials if failures > 1 else self._first_dials:
                    link = await self._dialer.link(record.peer)
                with closing(Probe(link, watch.wake)) as probe:
                    while True:
                        record = watch.seen.record
                        rtt = await probe.check(record)
                        failures = 0
                        rtt += (1 - _SMOOTHING) * ((watch.seen.rtt or rtt) - rtt)
                        self._update(watch, Observation(watch.seen.record, rtt, None, claim_of(record)))
                        await watch.rest(_PROBE_SECONDS * random.uniform(0.7, 1.3))  # jitter spreads the probes out
            except NetworkError as error:
                self._update(watch, replace(watch.seen, problem=explain(error), probed=claim_of(record)))
            pause = doubling(_FIRST_RETRY_SECONDS, failures, _LAST_RETRY_SECONDS)
            await asyncio.sleep(_FIRST_RETRY_SECONDS)  # a peer that hangs up at once must not make us spin
            await watch.rest(_LAST_RETRY_SECONDS if watch.seen.record.state == OFFLINE else pause)
            failures += 1

    def _update(self, watch: _WatchedServer, seen: Observation) -> None:
        if seen.state != watch.seen.state or not watch.seen.probed:
            self.changed.set()
        watch.seen = seen
