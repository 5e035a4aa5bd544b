"""Routing, placement and the directory, with up to 10,000 servers on 80 blocks."""

import asyncio
import statistics
import time
from collections import Counter
from contextlib import AsyncExitStack
from random import Random

import msgspec

from benchmarks.monitor import BLOCKS, synthetic
from tepals.client.config import ClientConfig
from tepals.client.swarm.planner import Planner
from tepals.client.swarm.servers import Servers
from tepals.core.blocks import Blocks
from tepals.core.limits import MAX_BUCKET_BYTES
from tepals.core.records import ONLINE
from tepals.core.retry import Attempts
from tepals.core.routing import best_route, step_seconds
from tepals.net import directory
from tepals.net.identity import Identity
from tepals.net.node import Node, NodeConfig
from tepals.sim.swarm import Simulation
from tepals.sim.world import GIB, USUAL_MIX, World

NODES = 8


async def routing(identities):
    """As a client does it, from its records to a route."""
    rng, settings, whole = Random(0), ClientConfig(), Blocks(0, BLOCKS)
    servers = Servers(None, "0" * 32, lambda: settings)
    for record in synthetic(identities, rng):
        servers._on_record(record)
        servers.reputation.note_rtt(record.peer, rng.uniform(0.01, 0.2))
    planner, seconds, routes = Planner(servers, settings, Attempts(settings, 0), 512, 512), [], []
    for _ in range(21):
        began = time.perf_counter()
        routes.append(await planner.route(whole))
        seconds.append(time.perf_counter() - began)
    candidates = servers.reputation.candidates(servers.records(settings), 512, {})
    loss = statistics.median(step_seconds(each, candidates) for each in routes) / step_seconds(
        best_route(candidates, whole, rng), candidates
    )
    print(
        f"{len(identities)} servers: a route in {1000 * statistics.median(seconds):.1f} ms, "
        f"{loss:.2f} times as long as the best"
    )


def placement(count):
    servers = {kind: round(share * count) for kind, share in USUAL_MIX.items()}
    simulation = Simulation(World(model_blocks=BLOCKS, block_bytes=int(1.6 * GIB), servers=servers, uptime=0))
    while (sample := simulation.tick()).moves or any(record.state != ONLINE for record in simulation.records):
        pass
    print(
        f"{count} servers settle after {sample.time / 3600:.1f} h, at {sample.capacity / sample.bound:.1%} of the bound"
    )


async def traffic(identities):
    async with AsyncExitStack() as stack:
        nodes, peers = [], ()
        for _ in range(NODES):
            nodes.append(
                await stack.enter_async_context(
                    Node(NodeConfig(initial_peers=peers, host_maddrs=("/ip4/127.0.0.1/tcp/0",)))
                )
            )
            peers = tuple(await nodes[0].addresses())
        reader, sizes = await stack.enter_async_context(Node(NodeConfig(initial_peers=peers))), Counter()
        for nth, (identity, record) in enumerate(zip(identities, synthetic(identities, Random(0)), strict=True), 1):
            value, bucket = msgspec.msgpack.encode(directory.seal(record, identity)), directory.bucket_of(record.peer)
            sizes[bucket] += len(value)
            if nth % 100 == 0:
                assert await directory.publish(nodes[nth % NODES].dht, record, identity)
            else:  # the same, without the walk to the nodes that would take them
                key = directory.DHTID.generate(bucket)
                for node in sorted(nodes, key=lambda node: key.xor_distance(node.dht.node_id))[:5]:
                    assert node.dht.protocol.storage.store(key, value, record.expires, record.peer)
            if nth in (100, 1000, len(identities)):
                found, began = set(), time.perf_counter()
                received = await directory.read(reader.dht, lambda record, found=found: found.add(record.peer))
                print(
                    f"{nth} records of {sizes.total() // nth} bytes; "
                    f"the fullest key is at {max(sizes.values()) / MAX_BUCKET_BYTES:.1%} "
                    f"of its cap. A reading finds {len(found)}, "
                    f"in {received / 1e6:.1f} MB and {time.perf_counter() - began:.1f} s"
                )


def main():
    identities = [Identity.generate() for _ in range(10_000)]
    for count in 1000, 10_000:
        asyncio.run(routing(identities[:count]))
    for count in 100, 1000, 10_000:
        placement(count)
    asyncio.run(traffic(identities))


if __name__ == "__main__":
    main()
