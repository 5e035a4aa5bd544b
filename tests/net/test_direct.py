"""Two homes behind routers of their own, and one public node, in network namespaces of the test's own."""

import os
import socket
import struct
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest

import tepals
from tests.homes import enter
from tests.models import assert_close, local_blocks, states
from tests.needs import need_program, need_root
from tests.swarm import record_of

pytestmark = pytest.mark.slow

WAN, *OTHERS = (f"tepals-{os.getpid()}-{name}" for name in ("net", "router1", "flat1", "router2", "flat2"))
ROUTERS, HOMES = OTHERS[::2], OTHERS[1::2]


def wiring(nth, masquerade):
    """Router n is 11.0.n.2 outside. libp2p ignores the ranges that are reserved for tests. No route leads out."""
    router, home = ROUTERS[nth], HOMES[nth]
    return f"""
ip -n {WAN} link add line{nth} type veth peer name outside netns {router}
ip -n {home} link add inside type veth peer name inside netns {router}
ip -n {WAN} address add 11.0.{nth}.1/24 dev line{nth}
ip -n {router} address add 11.0.{nth}.2/24 dev outside
ip -n {router} address add 192.168.{nth}.1/24 dev inside
ip -n {home} address add 192.168.{nth}.2/24 dev inside
ip -n {WAN} link set line{nth} up
ip -n {router} link set outside up
ip -n {router} link set inside up
ip -n {home} link set inside up
ip -n {router} route add default via 11.0.{nth}.1
ip -n {home} route add default via 192.168.{nth}.1
ip netns exec {router} nft -f - <<END
table ip router {{
  chain incoming {{ type nat hook prerouting priority -100; }}
  chain outgoing {{ type nat hook postrouting priority 100; oif outside {masquerade}; }}
  chain firewall {{ type filter hook input priority 0; iif outside drop; }}
}}
END
"""


@pytest.fixture
def internet(swarm, request):
    need_root()
    need_program("ip", "iproute2")
    need_program("nft", "nftables")
    script = "".join(f"ip netns add {name}\nip -n {name} link set lo up\n" for name in (WAN, *OTHERS))
    script += "".join(
        f"ip netns exec {name} sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'\n" for name in (WAN, *ROUTERS)
    )
    try:
        subprocess.run(["sh", "-ec", script + wiring(0, request.param) + wiring(1, request.param)], check=True)
        listening = "--host_maddrs", "/ip4/11.0.0.1/tcp/4001"
        swarm.address = swarm.command("bootstrap", *listening, sabotage=partial(enter, WAN)).address
        yield swarm
    finally:
        for name in (WAN, *OTHERS):
            subprocess.run(["ip", "netns", "delete", name], check=False)


def serve(swarm, model, *flags):
    return swarm.launch(model, "0:8", "--host_maddrs", "/ip4/0.0.0.0/tcp/0", *flags, sabotage=partial(enter, HOMES[0]))


def call(model, address, server):
    remote = tepals.AutoDistributedModel.from_pretrained(model, initial_peers=[address], max_retries=0)
    assert_close(remote.layers(states(4, 100)), local_blocks(model, states(4, 100)))
    connection = remote.remote_blocks.sequence_manager.connection()
    print("it is at", connection.run(connection.servers._node.daemon.address_of(server.id)))
    print("it is reached", record_of(remote, server).reached, flush=True)


def called_from_the_other_home(swarm, model, server):
    known = SimpleNamespace(id=server.started().wait_for(r"Listening at \S+/p2p/(\w+)\n")[1])
    client = swarm.spawn(call, model, swarm.address, known, sabotage=partial(enter, HOMES[1]))
    assert client.exit_code() == 0
    return client.log


@pytest.mark.parametrize(
    ("internet", "is_direct"), [("masquerade", True), ("masquerade fully-random", False)], indirect=["internet"]
)
def test_homes_talk_directly_if_their_routers_keep_ports_and_otherwise_through_the_relay(internet, llama, is_direct):
    log = called_from_the_other_home(internet, llama, serve(internet, llama))
    assert ("it is at /ip4/11.0.0.2/tcp/" in log, "p2p-circuit" in log) == (is_direct, not is_direct)
    assert "it is reached relay" in log


def map_ports():
    """A router's side of NAT-PMP (RFC 6886)."""
    with socket.socket(type=socket.SOCK_DGRAM) as service:
        service.bind(("192.168.0.1", 5351))
        print("it maps ports", flush=True)
        while True:
            request, asker = service.recvfrom(12)
            answer = struct.pack("!BBHI", 0, 128 + request[1], 0, 1)
            if request[1] == 0:
                service.sendto(answer + socket.inet_aton("11.0.0.2"), asker)
                continue
            inner, outer, seconds = struct.unpack("!HHI", request[4:])
            subprocess.run(
                ["nft", f"add rule router incoming tcp dport {outer} dnat to {asker[0]}:{inner}"], check=True
            )
            print(f"port {outer} is mapped", flush=True)
            service.sendto(answer + struct.pack("!HHI", inner, outer, seconds), asker)


@pytest.mark.parametrize("internet", ["masquerade fully-random"], indirect=True)
def test_a_router_is_asked_for_a_port_only_with_the_flag_and_then_no_relay_is_needed(internet, llama):
    router = internet.spawn(map_ports, sabotage=partial(enter, ROUTERS[0]))
    router.wait_for("it maps ports")
    assert serve(internet, llama, "--no_auto_relay").exit_code() == 1
    assert "is mapped" not in router.log
    log = called_from_the_other_home(internet, llama, serve(internet, llama, "--map_port"))
    assert f"it is at /ip4/11.0.0.2/tcp/{router.wait_for('port ([0-9]+) is mapped')[1]}" in log
    assert "it is reached mapped" in log
