"""A home behind a masquerading router, in three network namespaces of the test's own."""

import asyncio
import os
import subprocess
from functools import partial

import pytest

import tepals
from tepals.core.errors import NetworkError
from tepals.net import node
from tepals.net.identity import Identity
from tepals.net.libp2p import Daemon
from tests import homes
from tests.models import assert_close, local_blocks, states
from tests.needs import need_program, need_root

pytestmark = pytest.mark.slow

WAN, ROUTER, HOME = (f"tepals-{os.getpid()}-{name}" for name in ("wan", "router", "home"))
FORWARDED_PORT = 4002
OFTEN = ["--update_period", "2"]
# libp2p ignores the ranges that are reserved for tests, so these are ordinary addresses. No route leads out of here.
WIRING = f"""
ip -n {WAN} link add outside type veth peer name outside netns {ROUTER}
ip -n {HOME} link add inside type veth peer name inside netns {ROUTER}
ip -n {WAN} address add 11.0.0.1/24 dev outside
ip -n {ROUTER} address add 11.0.0.2/24 dev outside
ip -n {ROUTER} address add 192.168.7.1/24 dev inside
ip -n {HOME} address add 192.168.7.2/24 dev inside
ip -n {WAN} link set outside up
ip -n {ROUTER} link set outside up
ip -n {ROUTER} link set inside up
ip -n {HOME} link set inside up
ip -n {HOME} route add default via 192.168.7.1
ip netns exec {ROUTER} sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'
ip netns exec {ROUTER} nft -f - <<END
table ip router {{
  chain incoming {{ type nat hook prerouting priority -100; tcp dport {FORWARDED_PORT} dnat to 192.168.7.2; }}
  chain outgoing {{ type nat hook postrouting priority 100; oif outside masquerade fully-random; }}
  chain firewall {{ type filter hook input priority 0; policy drop; }}
}}
END
"""


def enter(namespace):
    node._REJOIN_SECONDS = 1
    homes.enter(namespace)


def start_relay(swarm):
    swarm.relay = swarm.command("bootstrap", "--port", "4001", machine="relay", sabotage=partial(enter, WAN))
    swarm.address = swarm.relay.address


@pytest.fixture
def internet(swarm):
    """The swarm, with its bootstrap node on the far side of the router."""
    need_root()
    need_program("ip", "iproute2")
    need_program("nft", "nftables")
    try:
        rooms = "".join(f"ip netns add {name}\nip -n {name} link set lo up\n" for name in (WAN, ROUTER, HOME))
        subprocess.run(["sh", "-ec", rooms + WIRING], check=True)
        start_relay(swarm)
        yield swarm
    finally:
        for name in (WAN, ROUTER, HOME):
            subprocess.run(["ip", "netns", "delete", name], check=False)


def serve(swarm, namespace, model, span, *flags, port=0):
    return swarm.launch(
        model, span, "--host_maddrs", f"/ip4/0.0.0.0/tcp/{port}", *flags, sabotage=partial(enter, namespace)
    )


def send_4_mib_each_way(model, address):
    blocks = tepals.AutoDistributedModel.from_pretrained(model, initial_peers=[address], max_retries=0).layers
    hidden = states(128, 128)
    assert hidden.nbytes == 4 << 20
    assert_close(blocks(hidden), local_blocks(model, hidden))


def test_a_server_behind_nat_serves_through_a_relay_even_after_that_restarts(internet, llama):
    public, hidden = serve(internet, WAN, llama, "0:4", *OFTEN), serve(internet, HOME, llama, "4:8", *OFTEN)
    assert "relay" in hidden.started().log and "relay" not in public.started().log
    client = internet.spawn(send_4_mib_each_way, llama, internet.address, sabotage=partial(enter, WAN))
    assert client.exit_code() == 0
    internet.relay.kill()
    start_relay(internet)
    hidden.wait_for("registering with it again")
    client = internet.spawn(send_4_mib_each_way, llama, internet.address, sabotage=partial(enter, WAN))
    assert client.exit_code() == 0


def test_a_forwarded_port_needs_no_relay_and_with_neither_the_cure_is_given(internet, llama):
    forwarded = serve(internet, HOME, llama, "0:8", port=FORWARDED_PORT)
    stuck = serve(internet, HOME, llama, "0:8", "--no_auto_relay")
    doctor = internet.command(
        "doctor", "--initial_peers", internet.address, "--device", "cpu", sabotage=partial(enter, HOME)
    )
    assert "relay" not in forwarded.started().log and f"/ip4/11.0.0.2/tcp/{FORWARDED_PORT}" in forwarded.log
    assert stuck.exit_code() == 1 and "Forward a port" in stuck.log.splitlines()[-1] and "Loading" not in stuck.log
    assert doctor.exit_code() == 0 and "come through a relay" in doctor.log
    client = internet.spawn(send_4_mib_each_way, llama, internet.address, sabotage=partial(enter, WAN))
    assert client.exit_code() == 0


@pytest.mark.parametrize(("flags", "answer"), [([], "NO_RESERVATION"), (["--no_relay"], "protocols not supported")])
def test_a_bootstrap_node_that_is_told_not_to_relay_does_not(swarm, flags, answer):
    async def dial_through(relay):
        daemon = await Daemon.start(Identity.generate().private_key, [], [])
        try:
            await daemon.connect(Identity.generate().peer, f"{relay}/p2p-circuit", 30)
        finally:
            await daemon.stop()

    with pytest.raises(NetworkError, match=answer):
        asyncio.run(dial_through(swarm.command("bootstrap", "--host_maddrs", "/ip4/127.0.0.1/tcp/0", *flags).address))
