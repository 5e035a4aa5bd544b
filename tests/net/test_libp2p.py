import asyncio

import psutil
import pytest

from tepals.net import libp2p
from tepals.net.identity import Identity
from tests.swarm import wait_until


def test_a_daemon_whose_start_is_cancelled_does_not_run_on(monkeypatch):
    started = []

    async def cancel(p2p):
        started.append(psutil.Process(p2p._child.pid))
        raise asyncio.CancelledError

    async def start():
        with pytest.raises(asyncio.CancelledError):
            await libp2p.Daemon.start(Identity.generate().private_key, [], [])
        await asyncio.to_thread(wait_until, lambda: not started[0].is_running(), "the daemon to end")

    monkeypatch.setattr(libp2p.P2P, "_ping_daemon", cancel)
    asyncio.run(start())
