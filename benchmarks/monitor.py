"""Times the monitor on a large swarm, and counts what page loads cost that swarm. Run it on an idle machine.

The synthetic servers have signed records in a real DHT node, and answer probes on sockets within this process.
"""

import argparse
import asyncio
import socket
import statistics
import time
from collections import Counter
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import httpx2

from tepals.core.errors import NetworkError
from tepals.core.messages import Check, Missed
from tepals.core.records import JOINING, ONLINE, ServerRecord
from tepals.monitor import service
from tepals.monitor.commands import JoinInfo
from tepals.monitor.publisher import Publisher
from tepals.net import directory
from tepals.net.identity import Identity
from tepals.net.link import Link
from tepals.net.node import Node, NodeConfig
from tepals.web.site import listen, url_of

BLOCKS, PERIOD, WINDOW = 80, 3.0, 30.0


def synthetic(identities, rng):
    now = time.time()
    for nth, identity in enumerate(identities):
        length = rng.randint(4, 24)
        start = min(max(rng.randrange(-12, BLOCKS), 0), BLOCKS - length)
        yield ServerRecord(
            peer=identity.peer,
            issued=now,
            expires=now + 3000,
            started=now - rng.expovariate(1e-5),
            state=JOINING if rng.random() < 0.03 else ONLINE,
            version="0.1.0",
            public_name=rng.choice(["", f"synthetic-{nth}"]),
            model="0" * 32,
            model_name="synthetic",
            model_blocks=BLOCKS,
            start=start,
            end=start + length,
            dtype="bfloat16",
            quant_type=rng.choice(["none", "int8", "nf4"]),
            device="cuda",
            throughput=rng.uniform(200, 2000),
            sessions=rng.randrange(9),
            cache_tokens=16384,
            free_tokens=rng.randrange(16384),
            next_rtts={other.peer: rng.uniform(0.01, 0.2) for other in rng.choices(identities, k=8)},
        )


def observe(traffic, rebuilds, dead):
    """Counts everything that the monitor asks of the swarm, and times each rebuild."""
    read, publish, links = Node.read_directory, Publisher.publish, []

    async def open_stream(_, peer):
        traffic["dials"] += 1
        if peer in dead:
            raise NetworkError("connection refused")
        ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        link = Link(peer, theirs, patience=60)

        def answer(frame):
            if isinstance(frame.message, Check):
                traffic["probes"] += 1
                link.send(Missed(frame.message.session, 0))

        links.append(asyncio.create_task(link.run(answer)))
        return ours

    def counted_read(*args):
        traffic["directory reads"] += 1
        return read(*args)

    def timed_publish(*args):
        began = time.perf_counter()
        publish(*args)
        rebuilds.append(time.perf_counter() - began)

    Node.open_stream, Node.read_directory, Publisher.publish = open_stream, counted_read, timed_publish


def load_pages(url):
    loads, deadline = 0, time.monotonic() + WINDOW
    with httpx2.Client(base_url=url) as browser:
        model = browser.get("/api/v1/state").json()["model_reports"][0]["id"]
        while time.monotonic() < deadline:
            for path in ("/", "/api/v1/state", f"/api/v1/history/{model}", "/metrics"):
                browser.get(path).raise_for_status()
            loads += 1
    return loads


async def main(args, folder):
    identities, traffic, rebuilds = [Identity.generate() for _ in range(args.servers)], Counter(), []
    observe(traffic, rebuilds, dead={identity.peer for identity in identities[::40]})
    async with Node(NodeConfig(host_maddrs=("/ip4/127.0.0.1/tcp/0",))) as bootstrap:
        for identity, record in zip(identities, synthetic(identities, Random(0)), strict=True):
            await directory.publish(bootstrap.dht, record, identity)
        peers, listener = tuple(await bootstrap.addresses()), listen("127.0.0.1", args.port)
        work = service.serve(NodeConfig(initial_peers=peers), JoinInfo(peers, False), PERIOD, folder / "h", listener)
        monitor = asyncio.create_task(work)
        if args.port:
            await monitor
        await asyncio.sleep(WINDOW)
        traffic.clear()
        await asyncio.sleep(WINDOW)
        print(f"{args.servers} servers on {BLOCKS} blocks")
        print(f"a rebuild: median {statistics.median(rebuilds):.2f} s, slowest {max(rebuilds):.2f} s")
        print(f"in {WINDOW:g} s with no page loads: {sorted(traffic.items())}")
        traffic.clear()
        loads = await asyncio.to_thread(load_pages, url_of(listener))
        print(f"in {WINDOW:g} s with {loads} page loads: {sorted(traffic.items())}")
        monitor.cancel()
        await asyncio.wait([monitor])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=1000)
    parser.add_argument("--port", type=int, default=0, help="serve the page here, and time nothing")
    with TemporaryDirectory() as scratch:
        asyncio.run(main(parser.parse_args(), Path(scratch)))
