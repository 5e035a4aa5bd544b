"""Homes: network namespaces of our own, each with a shaped uplink, some way from each other. No route leads out.

The kernel may lack netem, so each home's only link is a TUN device, and one process delays the packets between them.
"""

import ctypes
import fcntl
import os
import select
import struct
import subprocess
import time
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial

_TUNSETIFF, _TUN_WITH_NO_HEADER = 0x400454CA, 0x1001


def enter(namespace):
    """Moves this thread there, with all threads and processes that it starts from now on."""
    with open(f"/run/netns/{namespace}") as file:  # noqa: PTH123
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


def _carry(namespaces, delay):
    """Home n has the addresses 11.0.n.x. libp2p would ignore the ranges that are reserved for tests."""
    devices = []
    for namespace in namespaces:
        enter(namespace)
        devices.append(os.open("/dev/net/tun", os.O_RDWR))
        fcntl.ioctl(devices[-1], _TUNSETIFF, struct.pack("16sH", b"uplink", _TUN_WITH_NO_HEADER))
    print("the homes are wired", flush=True)
    under_way = deque()
    while True:
        pause = max(0.001, under_way[0][0] - time.monotonic()) if under_way else None
        for device in select.select(devices, [], [], pause)[0]:
            under_way.append((time.monotonic() + delay, os.read(device, 1 << 16)))
        while under_way and under_way[0][0] <= time.monotonic():
            _, packet = under_way.popleft()
            if packet[0] >> 4 == 4 and packet[18] < len(devices):  # IPv4, and the third number of its destination
                with suppress(OSError):
                    os.write(devices[packet[18]], packet)


class Homes:
    def __init__(self, swarm, names):
        self._swarm, self.names = swarm, names

    def within(self, nth):
        """A `sabotage` that puts a peer in a home."""
        return partial(enter, self.names[nth])

    def run(self, nth, script):
        subprocess.run(["ip", "netns", "exec", self.names[nth], "sh", "-ec", script], check=True)

    def address(self, nth, host=1):
        self.run(nth, f"ip address flush uplink; ip address add 11.0.{nth}.{host}/16 dev uplink")

    def shape(self, nth, megabits):
        """Its router holds up to a second of packets, as many do."""
        self.run(nth, f"tc qdisc replace dev uplink root tbf rate {megabits}mbit burst 16kb latency 1s")

    def start_bootstrap(self, nth, *flags):
        self._swarm.address = self._swarm.command(
            "bootstrap", "--port", 4001, *flags, sabotage=self.within(nth)
        ).address

    def launch(self, nth, model, blocks, *flags):
        listening = "--host_maddrs", "/ip4/0.0.0.0/tcp/0", "--skip_reachability_check"
        return self._swarm.launch(model, blocks, *listening, *flags, sabotage=self.within(nth))


@contextmanager
def homes_for(swarm, count, megabits=10, rtt=0.04):
    """It needs root, and iproute2."""
    homes = Homes(swarm, [f"tepals-{os.getpid()}-home{nth}" for nth in range(count)])
    try:
        for name in homes.names:
            subprocess.run(["ip", "netns", "add", name], check=True)
        swarm.spawn(_carry, homes.names, rtt / 2).wait_for("are wired")
        for nth in range(count):
            homes.run(nth, "ip link set lo up; ip link set uplink up")
            homes.address(nth)
            homes.shape(nth, megabits)
        yield homes
    finally:
        for name in homes.names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
