"""The directory, on real DHT nodes."""

import asyncio
import time
from contextlib import AsyncExitStack

import msgspec
import pytest

from tepals.core import limits
from tepals.core.records import MAX_NAME_LENGTH
from tepals.net.directory import bucket_of, seal
from tepals.net.identity import Identity
from tepals.net.libp2p import DHTID, DHTLocalStorage, DictionaryDHTValue
from tepals.net.node import Node, NodeConfig
from tests.records import record_for

pytestmark = pytest.mark.slow


def on_nodes(count, test):
    async def run():
        async with AsyncExitStack() as stack:
            nodes, peers = [], ()
            for _ in range(count):
                config = NodeConfig(initial_peers=peers, host_maddrs=("/ip4/127.0.0.1/tcp/0",))
                nodes.append(await stack.enter_async_context(Node(config)))
                peers = tuple(await nodes[0].addresses())
            await test(*nodes, await stack.enter_async_context(Node(NodeConfig(initial_peers=peers))))

    asyncio.run(run())


def forgeries(victim, forger):
    """(key, subkey, value, expiry), each newer than the victim's own record."""
    theirs, own = record_for(victim, 200, end=8), record_for(forger.peer, 200)
    bucket, own_bucket = bucket_of(victim), bucket_of(forger.peer)
    immortal = record_for(forger.peer, 10 * limits.MAX_RECORD_SECONDS)
    backwards = msgspec.structs.replace(own, start=5)
    return [
        (bucket, victim, seal(theirs, forger), theirs.expires),
        (bucket, victim, seal(own, forger), own.expires),
        (bucket, victim, b"junk", theirs.expires),
        (bucket, None, "replaces the whole key", theirs.expires),
        (own_bucket, forger.peer, seal(own, forger) | {"signature": bytes(64)}, own.expires),
        (own_bucket, forger.peer, seal(own, forger) | {"padding": bytes(limits.MAX_RECORD_BYTES)}, own.expires),
        (own_bucket, forger.peer, seal(own, forger), own.expires + 1),
        (own_bucket, forger.peer, seal(immortal, forger), immortal.expires),
        (own_bucket, forger.peer, seal(backwards, forger), own.expires),
    ]


def test_a_reader_finds_every_server_when_no_node_holds_them_all():
    async def test(*nodes):
        records = [record_for(node.peer) for node in nodes[:-1]]
        assert all([await node.publish(record) for node, record in zip(nodes, records, strict=False)])
        assert sorted(await nodes[-1].records(), key=lambda record: record.issued) == records

    on_nodes(12, test)


def test_honest_nodes_refuse_forgeries_and_readers_ignore_those_that_a_dishonest_one_keeps():
    async def test(honest, dishonest, reader):
        dishonest.dht.protocol.storage = DHTLocalStorage()
        record = record_for(honest.peer)
        await honest.publish(record)
        for key, subkey, value, expiry in forgeries(honest.peer, dishonest.identity):
            assert not await dishonest.dht.store(key, value, expiry, subkey=subkey, exclude_self=True)
            dishonest.dht.protocol.storage.clear()
            dishonest.dht.protocol.storage.store(DHTID.generate(key), msgspec.msgpack.encode(value), expiry, subkey)
            assert await reader.records() == [record]

    on_nodes(2, test)


def test_a_dictionary_that_breaks_hivemind_hides_nothing():
    async def test(honest, dishonest, reader):
        record, broken = record_for(honest.peer), DictionaryDHTValue()
        await honest.publish(record)
        broken.packb = lambda: msgspec.msgpack.encode(["no size", record.expires, [["x", b"y", record.expires]]])
        dishonest.dht.protocol.storage = DHTLocalStorage()
        dishonest.dht.protocol.storage.store(DHTID.generate(bucket_of(honest.peer)), broken, record.expires + 1)
        assert await reader.records() == await honest.records() == [record]

    on_nodes(2, test)


def test_the_record_issued_last_wins_even_if_it_expires_first():
    async def test(server, other, reader):
        for lifetime in (1000, 100):
            await server.publish(record := record_for(server.peer, lifetime))
            assert await reader.records() == [record]

    on_nodes(2, test)


def test_a_replayed_record_does_not_take_the_newer_one_with_it():
    async def test(server, other, reader):
        old, new = record_for(server.peer, 1), record_for(server.peer, 100)
        await server.publish(new)
        await other.dht.store(bucket_of(old.peer), seal(old, server.identity), old.expires, subkey=old.peer)
        await asyncio.sleep(old.expires + 0.1 - time.time())
        assert await reader.records() == [new]

    on_nodes(2, test)


@pytest.mark.parametrize("kind", ["Ed25519", "RSA"])
def test_the_largest_record_that_a_server_makes_fits(tmp_path, kind):
    if kind == "RSA":
        from hivemind.p2p import P2P

        P2P.generate_identity(str(tmp_path / "key"))
    identity, name = Identity.at(tmp_path / "key"), "x" * MAX_NAME_LENGTH
    links = {Identity.generate().peer: 0.1 for _ in range(limits.MAX_NEXT_SERVERS)}
    record = record_for(
        identity.peer,
        model="f" * 32,
        model_name=name,
        public_name=name,
        prefix=name,
        revision=name,
        adapters=[name] * limits.MAX_ADAPTERS,
        next_rtts=links,
        relays=["x" * limits.MAX_RELAY_ADDRESS] * limits.MAX_RELAYS,
    )
    assert len(msgspec.msgpack.encode(seal(record, identity))) <= limits.MAX_RECORD_BYTES


def test_a_directory_that_is_too_large_for_one_reply_is_read_whole():
    async def test(holder, reader):
        identities, name = [Identity.generate() for _ in range(3000)], "x" * MAX_NAME_LENGTH
        for identity in identities:
            record = record_for(
                identity.peer, 600, adapters=[name] * 8, public_name=name, model_name=name, revision=name
            )
            value, key = msgspec.msgpack.encode(seal(record, identity)), DHTID.generate(bucket_of(record.peer))
            assert len(value) > 1400 and holder.dht.protocol.storage.store(key, value, record.expires, record.peer)
        assert len(await reader.records()) == 3000

    on_nodes(1, test)
