import asyncio
import stat

import pytest

from tepals.core.errors import InvalidRequestError
from tepals.net.addresses import parse_peers
from tepals.net.identity import Identity, is_signed_by
from tepals.net.libp2p import Daemon

PEER = "/ip4/127.0.0.1/tcp/31337/p2p/12D3KooWPDR42nK3KMNYTxD7K7ofdXPMW4Pn6S4YJmX1xXttQPiz"


@pytest.mark.parametrize("kind", ["Ed25519", "RSA"])
def test_libp2p_derives_the_same_peer_id(tmp_path, kind):
    path = tmp_path / "peer.key"
    if kind == "RSA":
        from hivemind.p2p import P2P

        P2P.generate_identity(str(path))  # as Petals' users have
    identity = Identity.at(path)

    async def daemons_id():
        daemon = await Daemon.start(identity.private_key, [], [])
        await daemon.stop()
        await daemon.exited()
        return str(daemon.p2p.peer_id)

    assert asyncio.run(daemons_id()) == identity.peer == Identity.at(path).peer
    assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert is_signed_by(identity.public_key, identity.sign(b"this"), b"this")
    assert not is_signed_by(identity.public_key, identity.sign(b"this"), b"that")


@pytest.mark.parametrize("content", [b"", b"my notes"])
def test_a_file_that_is_no_identity_is_named_and_left_alone(tmp_path, content):
    (tmp_path / "notes").write_bytes(content)
    with pytest.raises(InvalidRequestError, match="notes is not an Ed25519 or RSA identity"):
        Identity.at(tmp_path / "notes")
    assert (tmp_path / "notes").read_bytes() == content


@pytest.mark.parametrize("given", [PEER, f' "{PEER}",\r\n', [f"['{PEER}',", f"“{PEER}”]"]])
def test_a_pasted_address_is_the_same_as_a_clean_one(given):
    assert parse_peers(given) == [PEER]


def test_peers_come_from_the_environment_unless_given(monkeypatch):
    other = PEER.replace("31337", "4001")
    monkeypatch.setenv("TEPALS_INITIAL_PEERS", f"{PEER} {other}")
    assert (parse_peers(None), parse_peers([other])) == ([PEER, other], [other])


@pytest.mark.parametrize("address", ["localhost:31337", "/ip4/127.0.0.1/tcp/31337", PEER[:-9], "/ip4/999.0.0.1/tcp/1"])
def test_a_wrong_address_is_named(address):
    with pytest.raises(InvalidRequestError, match=address):
        parse_peers(address)
