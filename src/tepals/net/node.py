"""This process's membership of the swarm: a libp2p daemon and a DHT node, kept running and joined."""

import asyncio
import itertools
import logging
import math
import re
import time
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tepals.core.errors import NetworkError
from tepals.core.records import ServerRecord
from tepals.net import directory, punch, reachability
from tepals.net.addresses import check_port_is_free, is_behind_nat, is_own_address, source_address, telling_addresses
from tepals.net.identity import Identity, claim
from tepals.net.leftovers import remove_leftovers
from tepals.net.libp2p import DHTID, Daemon, DHTNode, PeerID, StreamHandler, ValidationError
from tepals.net.nat import Nat
from tepals.net.swarm_key import KEY_VARIABLE, SwarmKey

logger = logging.getLogger(__name__)

PROTOCOL = "/tepals/1"
_REJOIN_SECONDS = 10.0
_WATCH_SECONDS = 0.8
_PUNCH_SECONDS = 600.0  # between tries for one peer
_READING_BYTES_A_SECOND = 64 << 10
_GREETINGS = 3  # a peer that has only just started may miss the first


@dataclass(frozen=True, kw_only=True)
class NodeConfig:
    initial_peers: tuple[str, ...] = ()
    host_maddrs: tuple[str, ...] = ()  # with none, the node only dials out, and stores nothing for others
    announce_maddrs: tuple[str, ...] = ()
    identity_paths: tuple[Path, ...] = ()  # the first that is free is used; with none, a new identity is
    swarm_key: SwarmKey | None = None
    is_relay: bool = False  # carries the traffic of peers that cannot be called
    knows_relays: bool = True  # False is the only way to carry none at all, but it can then use no relay either
    check_reachability: bool = False
    auto_relay: bool = True  # use the initial peers as relays, if the check fails
    map_port: bool = False  # ask the router for a port, by UPnP or NAT-PMP
    connect_timeout: float = 5.0


class Node:
    """A peer. `async with` starts it and joins the swarm; it then restarts its daemon and rejoins as needed."""

    daemon: Daemon
    dht: Any
    called_at: list[str]  # a few of its own addresses, for a server's record

    def __init__(self, config: NodeConfig, on_stream: StreamHandler | None = None) -> None:
        self.config = config
        self._on_stream = on_stream
        self._running = asyncio.Event()
        self.running_since = -math.inf  # when its daemon was last restarted; infinite while it is down
        self.rest_seconds = 0.0  # the least pause between routine reads of the directory; it grows with the swarm
        self.nat = Nat(config.initial_peers, config.auto_relay, config.map_port)
        self._relays_of: dict[str, list[str]] = {}  # other servers', from their records
        self._addresses_of: dict[str, list[str]] = {}  # the same
        self._moved: set[str] = set()  # servers whose addresses have changed since they were last dialled
        self._punched_at: dict[str, float] = {}  # by relayed server, when a try last failed
        self._source: str | None = None  # this machine's own address, when the daemon started
        self.restarted = asyncio.Event()

    async def __aenter__(self) -> Self:
        config = self.config
        async with AsyncExitStack() as held:
            remove_leftovers()
            paths = config.identity_paths
            self.identity = held.enter_context(claim(paths)) if paths else Identity.generate()
            self.peer = self.identity.peer
            for address in config.host_maddrs:
                check_port_is_free(address)
            await self._start()
            held.push_async_callback(lambda: self.daemon.stop())
            failures = await self._join()
            if failures and len(failures) == len(config.initial_peers):
                raise NetworkError(f"Cannot join the swarm through {'; '.join(failures)}")
            if config.check_reachability:
                if await self.nat.probe(self.daemon):
                    await self._restart()
                await self.nat.verify_relays(self.daemon)
            self._held = held.pop_all()
        for failure in failures:
            logger.warning("Joined without %s", failure)
        self._supervisor = asyncio.create_task(self._supervise())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._supervisor.cancel()
        await asyncio.wait([self._supervisor])
        await self._held.aclose()

    async def addresses(self) -> list[str]:
        return await self.daemon.addresses()

    async def open_stream(self, peer: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        await self._ready()
        if peer in self._moved:
            self._moved.remove(peer)
            with suppress(NetworkError):
                await self.daemon.reconnect(peer, self._addresses_of.get(peer, ()), self.config.connect_timeout)
        if relays := self._relays_of.get(peer):
            await self._reach_relayed(peer, relays)
        return await self.daemon.open_stream(peer, PROTOCOL, self.config.connect_timeout)

    async def _reach_relayed(self, peer: str, relays: list[str]) -> None:
        """Connects through a relay, and then directly if a hole can be punched."""

        async def is_relayed() -> bool:
            for relay in relays:
                with suppress(NetworkError):
                    await self.daemon.connect(peer, f"{relay}/p2p-circuit", self.config.connect_timeout)
                    return "p2p-circuit" in await self.daemon.address_of(peer)
            return False

        now = time.monotonic()
        self._punched_at = {each: at for each, at in self._punched_at.items() if now - at < _PUNCH_SECONDS}
        if await is_relayed() and self._listening and peer not in self._punched_at:
            await punch.go_direct(self.daemon, peer, relays, self.config.connect_timeout)
            if await is_relayed():
                self._punched_at[peer] = now

    async def publish(self, record: ServerRecord) -> bool:
        await self._ready()
        return await directory.publish(self.dht, record, self.identity)

    async def read_directory(
        self, on_record: Callable[[ServerRecord], None], buckets: Collection[str] = directory.BUCKETS
    ) -> None:
        """Calls `on_record` for each valid record as it arrives, and notes which servers are behind relays."""
        await self._ready()
        relays_of = {}
        issued: dict[str, float] = {}

        def note(record: ServerRecord) -> None:
            if record.relays:
                relays_of[record.peer] = self._relays_of[record.peer] = record.relays
            if record.addresses and record.issued > issued.get(record.peer, 0):
                issued[record.peer] = record.issued
                if not set(self._addresses_of.get(record.peer, ())) <= set(record.addresses):
                    self._moved.add(record.peer)
                self._addresses_of[record.peer] = record.addresses
            on_record(record)

        self.rest_seconds = await directory.read(self.dht, note, buckets) / _READING_BYTES_A_SECOND
        if len(buckets) == len(directory.BUCKETS):
            self._relays_of = relays_of
            self._addresses_of = {peer: self._addresses_of[peer] for peer in issued.keys() & self._addresses_of.keys()}
            self._moved &= issued.keys()

    async def records(self) -> list[ServerRecord]:
        """The newest record of every server in the swarm."""
        found: list[ServerRecord] = []
        await self.read_directory(found.append)
        return list({record.peer: record for record in sorted(found, key=lambda record: record.issued)}.values())

    async def _ready(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self.config.connect_timeout):
                await self._running.wait()

    async def _start(self) -> None:
        config = self.config
        self._source = source_address(config.initial_peers)
        self._listening = config.host_maddrs
        if not config.host_maddrs and self._source and is_behind_nat(self._source, config.initial_peers):
            self._listening = (f"/ip4/{self._source}/tcp/0",)  # so that it dials from one port, which punching needs
        self.daemon = await Daemon.start(
            self.identity.private_key,
            self._listening,
            self.nat.announced or config.announce_maddrs,
            config.swarm_key,
            is_relay=config.is_relay,
            relays=self.nat.relays,
            knows_relays=config.knows_relays,
            maps_port=config.map_port,
            is_client=not config.host_maddrs,
        )
        try:
            listening = await self.daemon.addresses() if config.host_maddrs else []
            self.called_at = [] if self.nat.relays else telling_addresses(listening, self._source)
            # Other nodes refuse a new DHT id under a peer id that they know, so it follows from the identity.
            self.dht = await DHTNode.create(
                p2p=self.daemon.p2p,
                node_id=DHTID.generate(self.peer),
                client_mode=not config.host_maddrs or bool(self.nat.relays),
                cache_on_store=False,
            )
            self.dht.protocol.storage = self.dht.protocol.cache = directory.RecordStorage()
            if config.host_maddrs:
                await reachability.answer_probes(self.daemon, is_relayed=bool(self.nat.relays))
                await punch.answer_observations(self.daemon)
            if self.nat.relays and (port := self.daemon.listening_port()):
                await punch.answer_punches(self.daemon, self.nat.relays, port)
            if self._on_stream is not None:
                await self.daemon.accept_streams(PROTOCOL, self._on_stream)
        except BaseException:
            await self.daemon.stop()
            raise

    async def _join(self) -> list[str]:
        """Greets the initial peers that the DHT is not in touch with. Returns what went wrong with each that failed."""
        known = {str(peer) for peer in self.dht.protocol.routing_table.peer_id_to_uid} | {self.peer}
        strangers = [address for address in self.config.initial_peers if address.rpartition("/")[2] not in known]
        outcomes = await asyncio.gather(*map(self.greet, strangers))
        if None in outcomes and self.config.host_maddrs:
            self.dht.blacklist.clear()
            await self.dht.find_nearest_nodes([self.dht.node_id])
        self._running.set()
        return [f"{address} ({why})" for address, why in zip(strangers, outcomes, strict=True) if why]

    async def greet(self, address: str) -> str | None:
        """Connects to a peer, and adds it to the DHT's routing table. Returns what went wrong, if anything did."""
        transport, _, peer = address.rpartition("/p2p/")
        try:
            await self.daemon.connect(peer, transport, self.config.connect_timeout)
            for attempt in range(_GREETINGS):
                await asyncio.sleep(0.2 * attempt)
                if node_id := await self.dht.protocol.call_ping(PeerID.from_base58(peer), validate=True):
                    await self.dht.protocol.update_routing_table(node_id, PeerID.from_base58(peer))
                    return None
        except NetworkError as error:
            return f"{error}; check the address, and that the peer is running"
        except ValidationError as error:
            if clocks := re.search(r"local: ([\d.]+), peer: ([\d.]+)", str(error)):
                offset = float(clocks[1]) - float(clocks[2])
                return f"this machine's clock is {offset:+.0f} s from its own; set both by NTP"
            return "it cannot call this machine back; check the firewall"
        if self.config.swarm_key is not None:
            return "it does not take this swarm key; check that its swarm is private, and that the key is the same"
        return f"it does not let us in; if its swarm is private, give --swarm_key_path or set {KEY_VARIABLE}"

    async def _restart(self) -> None:
        self._running.clear()
        self.running_since = math.inf
        await self.daemon.stop()
        while True:
            try:
                await self._start()
                break
            except NetworkError as error:
                logger.warning("%s", error)
                await asyncio.sleep(_REJOIN_SECONDS)
        await self._join()
        self.running_since = time.monotonic()
        self.restarted.set()

    async def _trouble(self) -> str:
        """Returns when the daemon needs a restart, and says why."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.daemon.exited(), _WATCH_SECONDS)
                return "The libp2p daemon stopped"
            if not self.daemon.has_sockets:
                return "The libp2p daemon's sockets have been removed"
            source = source_address(self.config.initial_peers)
            if self._source and source not in (None, self._source) and not is_own_address(self._source):
                return f"The libp2p daemon's address has changed from {self._source} to {source}"

    async def _supervise(self) -> None:
        """Restarts the daemon when it must, and periodically rejoins and checks that the node can still be dialled."""
        for nth in itertools.count(1):
            with suppress(TimeoutError):
                trouble = await asyncio.wait_for(self._trouble(), _REJOIN_SECONDS)
                self._running.clear()
                self.running_since = math.inf
                # A signal may have reached the daemon too. The pause lets a program that is stopping do so.
                await asyncio.sleep(0.5)
                logger.warning("%s; starting it again", trouble)
                await self._restart()
            await self._join()
            with suppress(NetworkError):
                if await self.nat.recheck(self.daemon, self.greet, nth):
                    await self._restart()
