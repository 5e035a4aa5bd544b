"""Keeps a node callable from behind a home router: at a forwarded port if there is one, or else through a relay."""

import asyncio
import itertools
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from tepals.core.errors import NetworkError
from tepals.core.limits import MAX_RELAY_ADDRESS, MAX_RELAYS
from tepals.net import reachability

if TYPE_CHECKING:
    from tepals.net.node import Node

logger = logging.getLogger(__name__)

_TURNS_A_RELAY_CHECK, _TURNS_A_DIAL_BACK = 12, 30


class Nat:
    """libp2p learns of addresses and relays only as it starts, so each change restarts the daemon."""

    def __init__(self, node: "Node") -> None:
        self.is_reachable: bool | None = None  # None if nobody has tried
        self.relays: list[str] = []  # that the node is called through
        self.announced: list[str] = []  # if the router forwards a port: its addresses, then the node's own
        self._node = node
        self._forwarded: list[str] = []
        self._relay_answered = True

    async def open(self) -> None:
        node = self._node
        reached = await reachability.dial_back(node.daemon, node.config.initial_peers)
        self.is_reachable = None if reached is None else bool(reached)
        if reached != []:
            await self._announce_also(reached or [])
            return
        if node.config.auto_relay:
            self.relays = [address for address in node.config.initial_peers if len(address) <= MAX_RELAY_ADDRESS]
            await node.restart()
            self.relays = (await self._working_relays(in_bulk=True))[:MAX_RELAYS]
        if not self.relays:
            raise NetworkError(
                "Peers cannot call this machine, and it has no working relay. Forward a port to it and give that as "
                "--port, or join through a bootstrap node that relays"
            )
        logger.info("Peers cannot call this machine, so they will come through the relay %s", self.relays[0])

    async def tend(self, turn: int) -> None:
        """A home's address can change, and a daemon that has lost its place at a relay does not ask again in time."""
        node = self._node
        with suppress(NetworkError):
            if self._forwarded and turn % _TURNS_A_DIAL_BACK == 0:
                await self._announce_also(await reachability.dial_back(node.daemon, node.config.initial_peers) or [])
            if self.relays:
                is_due = not self._relay_answered or turn % _TURNS_A_RELAY_CHECK == 0
                self._relay_answered = None in await asyncio.gather(*map(node.greet, self.relays))
                if is_due and self._relay_answered and not await self._working_relays(in_bulk=False):
                    logger.warning("The relay has stopped passing on calls; registering with it again")
                    await node.restart()

    async def _working_relays(self, *, in_bulk: bool) -> list[str]:
        trials = (reachability.relay_works(self._node.daemon, relay, in_bulk=in_bulk) for relay in self.relays)
        return list(itertools.compress(self.relays, await asyncio.gather(*trials)))

    async def _announce_also(self, reached: list[str]) -> None:
        own = [address.rpartition("/p2p/")[0] for address in await self._node.addresses()]
        if forwarded := [address for address in reached if address not in own]:
            logger.info("Peers can call this machine at %s", forwarded[0])
            self.announced = [*forwarded, *(address for address in own if address not in self._forwarded)]
            self._forwarded = forwarded
            await self._node.restart()
