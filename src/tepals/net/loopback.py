"""A stream from this process to itself through two libp2p daemons, for measuring a server with libp2p's overhead."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from tepals.net.identity import Identity
from tepals.net.libp2p import Daemon, StreamHandler
from tepals.net.node import PROTOCOL
from tepals.net.swarm_key import SwarmKey

_DIAL_SECONDS = 30.0


@asynccontextmanager
async def stream_to(handler: StreamHandler) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    key = SwarmKey(secrets.token_bytes(32))  # keeps this machine's other users out
    async with AsyncExitStack() as running:
        daemons = []
        for listen in (["/ip4/127.0.0.1/tcp/0"], []):
            daemons.append(await Daemon.start(Identity.generate().private_key, listen, [], key))
            running.push_async_callback(daemons[-1].stop)
        callee, caller = daemons
        await callee.accept_streams(PROTOCOL, handler)
        address, _, peer = (await callee.addresses())[0].rpartition("/p2p/")
        await caller.connect(peer, address, _DIAL_SECONDS)
        yield await caller.open_stream(peer, PROTOCOL, _DIAL_SECONDS)
