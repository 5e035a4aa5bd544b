"""What a client knows about the servers of one model: their records, and what it has seen of them itself."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from random import SystemRandom
from typing import Any

from msgspec.structs import replace

from tepals.client.config import ClientConfig
from tepals.core.audit import sessions_until_audit, sessions_until_first_audit
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError, NetworkError
from tepals.core.records import CHOOSING, JOINING, OFFLINE, ServerRecord
from tepals.core.retry import Ban
from tepals.core.routing import Candidate, RemoteSpan
from tepals.core.sanitize import one_line
from tepals.net.dialer import Dialer
from tepals.net.directory import BUCKETS
from tepals.net.node import Node

_ENOUGH_SERVERS = 300
_PROBES = 32  # servers pinged after each reading of the directory
_PROBE_WAIT_SECONDS = 1.0
_UNKNOWN_RTT = 0.25
_MEMORY_SECONDS = 120.0  # how long a measured time or a broken link is believed
_SPOILED_SECONDS = 3600.0
_RANDOM = SystemRandom()
_SMOOTHING = 0.2
_BUSY_SECONDS = 5.0
_MISSES = 2  # the first may only have overtaken the opening of its session

# Added to a step's time, so that a server is used only if no route avoids it.
_BUSY_PENALTY, _BAN_PENALTY = 1e2, 1e4


@dataclass
class _Server:
    record: ServerRecord
    ban: Ban = field(default_factory=Ban)
    busy_until: float = 0.0
    rtt: float = _UNKNOWN_RTT
    probed_at: float = 0.0
    block_seconds: float = 0.0
    timed_at: float = 0.0
    until_audit: float | None = None  # sessions
    spoiled_at: float = 0.0  # when what another server passed it was last found to be wrong
    misses: dict[str, list[float]] = field(default_factory=dict)  # when its outputs failed to reach other servers

    @property
    def is_known(self) -> bool:
        """Whether the client has seen anything that its record does not say."""
        return bool(self.ban.failures or self.busy_until or self.timed_at or self.misses)


class SwarmView:
    def __init__(self, node: Node, model: str, settings: Callable[[], ClientConfig]) -> None:
        self.model, self.dialer = model, Dialer(node)
        self._node, self._settings = node, settings
        self._servers: dict[str, _Server] = {}  # of every model, so that an error can say what else there is
        self._swarm_size = 0  # usable servers, at the latest whole reading
        self._reading: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        # These outlast records, so that a server cannot clear its name by staying away for a while.
        self._wrong: set[str] = set()
        self._disputed: dict[str, Blocks] = {}

    def keep_running(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """For work that nobody waits for."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def refresh(self, enough: Callable[[], bool] = lambda: False, anew: bool = False) -> None:
        """Reads the directory and pings servers. It stops waiting, but not reading, once it knows `enough`.

        A reading that is under way is shared, unless `anew` asks for one that begins after this call.
        """
        if anew and self._reading is not None:
            await asyncio.wait([self._reading])
        reading = self._start_reading()
        while not reading.done() and not enough():
            await asyncio.wait([reading], timeout=0.02)

    async def keep_fresh(self) -> None:
        """In a large swarm, a client needs only a sample. It reads all when that leaves blocks without a server."""
        buckets = _RANDOM.sample(BUCKETS, len(BUCKETS))
        while True:
            await asyncio.sleep(self._settings().update_period)
            wanted = math.ceil(len(buckets) * _ENOUGH_SERVERS / max(self._swarm_size, 1))
            await asyncio.wait([self._start_reading(buckets[:wanted])])

    def record(self, peer: str) -> ServerRecord | None:
        return self._servers[peer].record if peer in self._servers else None

    def records(self, settings: ClientConfig) -> list[ServerRecord]:
        """The servers that may be routed to."""
        now, prefix = time.time(), settings.dht_prefix or ""
        records = (server.record for peer, server in self._servers.items() if peer not in self._wrong)
        serving = [record for record in records if record.serves(self.model, prefix, now)]
        return serving if settings.admits_all else list(filter(settings.admits, serving))

    async def adapter_digest(self, name: str, settings: ClientConfig) -> str:
        """Where servers host different weights under one name, those that cover most of the model are meant."""

        def holders() -> dict[tuple[str, str], set[int]]:
            found = dict[tuple[str, str], set[int]]()
            for record in self._live():
                if record.model == self.model and record.state != OFFLINE and settings.admits(record):
                    for hosted in zip(record.adapters, record.adapter_digests, strict=False):
                        found.setdefault(hosted, set()).update(record.blocks.indices)
            return found

        def digests() -> list[tuple[int, str]]:
            names = {name, Path(name).name} if Path(name).expanduser().is_dir() else {name}
            return [(len(blocks), digest) for (each, digest), blocks in holders().items() if each in names]

        if not digests():
            await self.refresh(lambda: bool(digests()), anew=True)
        if not digests():
            others = sorted({one_line(each) for each, _ in holders()})[:10] or "none"
            raise InvalidRequestError(
                f"No server hosts the adapter {name!r} (they host {others}). "
                "Start servers with --adapters, or send it yourself with model.load_adapter"
            )
        return max(digests())[1]

    def candidates(self, records: Iterable[ServerRecord], tokens: int, lost: Mapping[str, int]) -> list[Candidate]:
        """For a step that needs `tokens` of cache, and has `lost` some servers so many times."""
        now, found = time.time(), []
        for record in records:
            server = self._servers[record.peer]
            candidate = Candidate.announced(record, server.rtt)
            if server.is_known or record.free_tokens < tokens or record.peer in lost:
                candidate = self._as_seen(candidate, lost.get(record.peer, 0), record.free_tokens < tokens, now)
            found.append(candidate)
        return found

    def _as_seen(self, candidate: Candidate, lost: int, is_full: bool, now: float) -> Candidate:
        peer, server = candidate.peer, self._servers[candidate.peer]
        wait = _BAN_PENALTY * server.ban.failures * self.is_banned(peer)
        wait += _BUSY_PENALTY * (lost + (self.is_busy(peer) or is_full))
        if now - server.timed_at < _MEMORY_SECONDS:
            candidate = replace(candidate, block_seconds=server.block_seconds, wait_seconds=0.0)
        links = {other: rtt for other, rtt in candidate.next_rtts.items() if self.are_linked(peer, other)}
        return replace(candidate, wait_seconds=candidate.wait_seconds + wait, next_rtts=links)

    def banned(self) -> set[str]:
        return {peer for peer, server in self._servers.items() if server.ban.failures and self.is_banned(peer)}

    def travel_seconds(self, route: Sequence[RemoteSpan], direct: bool) -> float:
        """What a step spends on links. One that nobody has measured is taken to be like the longer of its ends'."""
        servers = [self._servers[span.peer_id] for span in route if span.peer_id in self._servers]
        if not servers or any(server.rtt == _UNKNOWN_RTT for server in servers):
            return 0.0
        between = (
            min(a.record.next_rtts.get(b.record.peer, max(a.rtt, b.rtt)), a.rtt + b.rtt) if direct else a.rtt + b.rtt
            for a, b in pairwise(servers)
        )
        return (servers[0].rtt + sum(between) + servers[-1].rtt) / 2

    def is_banned(self, peer: str) -> bool:
        return (server := self._servers.get(peer)) is not None and server.ban.holds(server.record.issued, time.time())

    def is_busy(self, peer: str) -> bool:
        return (server := self._servers.get(peer)) is not None and time.time() < server.busy_until

    def are_linked(self, sender: str, receiver: str) -> bool:
        misses = self._servers[sender].misses.get(receiver, []) if sender in self._servers else []
        if receiver in self._servers and time.time() - self._servers[receiver].spoiled_at < _SPOILED_SECONDS:
            return False
        return len(misses) < _MISSES or time.time() - misses[0] > _MEMORY_SECONDS

    def is_wrong(self, peer: str) -> bool:
        return peer in self._wrong

    def is_disputed(self, peer: str, blocks: Blocks) -> bool:
        return peer in self._disputed and blocks.overlaps(self._disputed[peer])

    def is_due_for_audit(self, peer: str, rate: float) -> bool:
        """Asked once for each of its hops."""
        if not rate or (server := self._servers.get(peer)) is None:
            return False
        if server.until_audit is None:
            server.until_audit = sessions_until_first_audit(rate, _RANDOM)
        server.until_audit = min(server.until_audit, 2 / rate - 1) - 1
        if is_due := server.until_audit <= 0:
            server.until_audit += sessions_until_audit(rate, _RANDOM)
        return is_due

    def note_wrong(self, peers: Collection[str]) -> None:
        """Where several share a wrong result, each is audited at its next hop, to find which it was."""
        if len(peers) == 1:
            self._wrong.update(peers)
        for peer in self._servers.keys() & peers:
            self._servers[peer].until_audit = 0

    def note_spoiled(self, peer: str) -> None:
        """From now on the client feeds it itself, so that its next audit leaves no doubt."""
        if server := self._servers.get(peer):
            server.spoiled_at, server.until_audit = time.time(), 0

    def note_dispute(self, peers: Collection[str], blocks: Blocks) -> None:
        self._disputed |= dict.fromkeys(peers, blocks)

    def note_agreement(self, peers: Collection[str], blocks: Blocks) -> None:
        for peer in peers:
            if self.is_disputed(peer, blocks):
                del self._disputed[peer]

    def note_failure(self, peer: str, settings: ClientConfig) -> None:
        # Many sessions lose a server at the same moment, and that is one failure.
        if (server := self._servers.get(peer)) and time.time() - server.ban.since > settings.min_backoff:
            server.ban = server.ban.renewed(settings, time.time())

    def note_leaving(self, peer: str, settings: ClientConfig) -> None:
        """Avoids the server, and looks for spares that have come since the last reading."""
        if peer in self._servers and not self.is_banned(peer):
            self.note_failure(peer, settings)
            self._start_reading()

    def note_busy(self, peer: str) -> None:
        if server := self._servers.get(peer):
            server.busy_until = time.time() + _BUSY_SECONDS

    def note_miss(self, sender: str, receiver: str) -> None:
        if server := self._servers.get(sender):
            server.misses[receiver] = [*server.misses.get(receiver, ()), time.time()][-_MISSES:]

    def note_success(self, peer: str) -> None:
        if (server := self._servers.get(peer)) and server.ban.failures:
            server.ban = Ban()

    def note_step(self, peer: str, previous: str | None, seconds: float, blocks: int) -> None:
        """`seconds` passed at the client between the previous hop's output, or the step's start, and this one's."""
        if (server := self._servers.get(peer)) is None:
            return
        travel = server.rtt
        if before := self._servers.get(previous or ""):
            travel = (before.record.next_rtts.get(peer, before.rtt) + server.rtt - before.rtt) / 2
        # However the links were guessed, a hop is never free.
        observed = max(seconds - travel, 1e-4) / blocks
        fresh = time.time() - server.timed_at < _MEMORY_SECONDS
        server.block_seconds += (_SMOOTHING if fresh else 1.0) * (observed - server.block_seconds)
        server.timed_at = time.time()

    def hint(self, settings: ClientConfig) -> str:
        """What the directory holds that might explain a missing route."""
        live, prefix = self._live(), settings.dht_prefix or ""
        ours = [record for record in live if record.model == self.model]
        others = sorted({one_line(record.model_name) for record in live if record.model != self.model})
        prefixes = sorted({one_line(record.prefix) for record in ours if record.prefix != prefix})
        hints = {
            "Some were banned for wrong results.": any(record.peer in self._wrong for record in ours),
            "A server is still loading.": any(record.state in (CHOOSING, JOINING) for record in ours),
            f"Some servers of this model have another dht_prefix: {prefixes[:5]}.": prefixes,
            "allowed_servers, blocked_servers or allow_quantized_servers rules some out.": any(
                not settings.admits(r) for r in ours
            ),
            f"Servers with other weights or another config are never used; they hold {others[:5]}.": others,
        }
        return " ".join(text for text, applies in hints.items() if applies)

    def _live(self) -> list[ServerRecord]:
        now = time.time()
        return [server.record for server in self._servers.values() if server.record.expires > now]

    def _start_reading(self, buckets: Sequence[str] = BUCKETS) -> asyncio.Task[None]:
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read(buckets))
        return self._reading

    async def _read(self, buckets: Sequence[str]) -> None:
        await self._node.read_directory(self._on_record, buckets)
        now, settings = time.time(), self._settings()
        self._servers = {peer: server for peer, server in self._servers.items() if server.record.expires > now}
        servers = [self._servers[record.peer] for record in self.records(settings) if not self.is_banned(record.peer)]
        self._swarm_size = len(servers) if len(buckets) == len(BUCKETS) else self._swarm_size
        servers.sort(key=lambda server: (server.probed_at, -server.record.throughput))
        due = [server for server in servers if now - server.probed_at > settings.update_period / 2]
        if probes := {self.keep_running(self._probe(server, settings)) for server in due[:_PROBES]}:
            await asyncio.wait(probes, timeout=_PROBE_WAIT_SECONDS)

    def _on_record(self, record: ServerRecord) -> None:
        server = self._servers.setdefault(record.peer, _Server(record))
        if record.issued > server.record.issued:
            server.record = record

    async def _probe(self, server: _Server, settings: ClientConfig) -> None:
        server.probed_at = time.time()
        with suppress(NetworkError):
            server.rtt = await self.dialer.rtt(server.record.peer)
            return
        self.note_failure(server.record.peer, settings)
