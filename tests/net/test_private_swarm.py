import asyncio
import re
import shlex
import stat

import pytest

import tepals
from tepals.core.frames import Frame, encode_frame
from tepals.core.messages import Ping
from tepals.net import directory
from tepals.net.identity import Identity
from tepals.net.libp2p import DHTID, Daemon, DHTNode, PeerID
from tepals.net.node import PROTOCOL, Node, NodeConfig
from tepals.net.swarm_key import PROOF_BYTES, SwarmKey, create_key_file, load_key
from tests.models import assert_close, tokens
from tests.net.test_directory import record_for
from tests.swarm import Swarm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def private(tmp_path_factory, llama):
    """A swarm whose servers joined with the very flags that its bootstrap node printed."""
    with Swarm(tmp_path_factory.mktemp("private")) as swarm:
        swarm.public_address = swarm.address
        bootstrap = swarm.command("bootstrap", "--private", "--host_maddrs", "/ip4/127.0.0.1/tcp/0")
        flags = shlex.split(bootstrap.wait_for(r"tepals serve MODEL (.*)\n")[1])
        swarm.address, (swarm.key_path,) = bootstrap.address, swarm.folder.glob("**/swarm.key")
        swarm.servers = swarm.serve(llama, "0:4", "4:8", flags=[*flags, "--verbose"])
        yield swarm


def test_members_join_with_a_file_or_the_environment_and_the_key_stays_secret(private, llama, local, monkeypatch):
    by_file = private.client(llama, swarm_key_path=private.key_path)
    monkeypatch.setenv("TEPALS_SWARM_KEY", private.key_path.read_text())
    for remote in (by_file, private.client(llama)):
        assert_close(remote(tokens(1, 5)).logits, local(tokens(1, 5)).logits)
    secret = private.key_path.read_text().strip().partition(":")[2]
    shown = [by_file.config.to_json_string(), repr(load_key(None)), *(peer.log for peer in private.peers)]
    assert len(secret) == 64 and not any(secret in text for text in shown)
    assert stat.S_IMODE(private.key_path.stat().st_mode) == 0o600


def test_joining_with_no_key_or_the_wrong_one_names_the_cure(private, llama, tmp_path):
    create_key_file(tmp_path / "other.key")
    with pytest.raises(tepals.NetworkError, match="if its swarm is private"):
        private.client(llama)
    with pytest.raises(tepals.NetworkError, match="does not take this swarm key"):
        private.client(llama, swarm_key_path=tmp_path / "other.key")
    with pytest.raises(tepals.NetworkError, match="does not take this swarm key"):
        private.client(llama, swarm_key_path=private.key_path, initial_peers=[private.public_address])


@pytest.mark.parametrize("member", [False, True], ids=["outsider", "member, as a control"])
def test_only_a_member_can_read_announce_or_open_a_stream(private, member):
    """The peer skips the joining that would have told it to give up, and sends back the proof that it is shown."""
    server, key, identity = private.servers[0], load_key(private.key_path), Identity.generate()

    async def attempt():
        daemon = await Daemon.start(identity.private_key, [], [], key if member else None)
        try:
            dht = await DHTNode.create(p2p=daemon.p2p, client_mode=True)
            await daemon.connect(server.id, server.address.rpartition("/p2p/")[0], 30)
            dht.protocol.routing_table.add_or_update_node(DHTID.generate(server.id), PeerID.from_base58(server.id))
            found = []
            await directory.read(dht, found.append)
            dht.protocol.routing_table.add_or_update_node(DHTID.generate(server.id), PeerID.from_base58(server.id))
            await directory.publish(dht, record_for(identity.peer), identity)
            async with Node(NodeConfig(initial_peers=(private.address,), swarm_key=key)) as reader:
                announced = identity.peer in {record.peer for record in await reader.records()}
            stream, writer = await daemon.open_stream(server.id, PROTOCOL, 30)
            echo = b"" if member else await stream.readexactly(PROOF_BYTES)
            writer.write(echo + b"".join(encode_frame(Frame(Ping(1)))))  # a second write could find the stream closed
            answered = bool(await stream.read(1))
            writer.close()
            return bool(found), announced, answered
        finally:
            await daemon.stop()

    assert asyncio.run(attempt()) == (member, member, member)


KEY = "tepals-swarm-key-v1:" + "0f" * 32


@pytest.mark.parametrize("content", [KEY.encode(), f' "{KEY}"\r\n'.encode("utf-8-sig"), f"{KEY}\r\n".encode("utf-16")])
def test_a_version_1_key_opens_however_it_was_saved_and_is_never_replaced(tmp_path, content):
    (path := tmp_path / "swarm.key").write_bytes(content)
    create_key_file(path)
    assert load_key(path) == SwarmKey(b"\x0f" * 32)


def test_a_damaged_or_misplaced_key_is_refused_without_being_shown(tmp_path, monkeypatch):
    (tmp_path / "cut").write_text(KEY[:-1])
    monkeypatch.setenv("TEPALS_SWARM_KEY", "")  # as after a failed $(cat …), which must not mean a public swarm
    for path in (tmp_path / "cut", tmp_path / "absent", KEY, None):
        with pytest.raises(tepals.InvalidRequestError) as raised:
            load_key(path)
        assert not re.search("(0f){8}", str(raised.value))
