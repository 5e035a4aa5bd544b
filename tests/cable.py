"""A cable that can be made slow, or cut: a TCP proxy on loopback, steered by a file."""

import asyncio
import socket
from contextlib import suppress
from pathlib import Path


def lay(routes, control):
    """`routes` maps ports to listen on to ports to call. `control/PORT` may hold `cut`, or `DELAY BYTES_A_SECOND`."""
    asyncio.run(_serve(routes, Path(control)))


async def _serve(routes, control):
    states = {}

    async def pump(reader, writer, port):
        loop, queue, free_at = asyncio.get_running_loop(), asyncio.Queue(), 0.0

        async def deliver():
            while item := await queue.get():
                await asyncio.sleep(item[0] - loop.time())
                while states[port] == "cut":
                    await asyncio.sleep(0.05)
                writer.write(item[1])
            writer.close()

        delivery = asyncio.create_task(deliver())
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                delay, rate = map(float, states[port].split()) if " " in states[port] else (0, float("inf"))
                free_at = max(free_at, loop.time()) + len(data) / rate
                queue.put_nowait((free_at + delay, data))
        queue.put_nowait(None)
        await delivery

    async def listen(port):
        async def connect(near_in, near_out):
            try:
                far_in, far_out = await asyncio.open_connection("127.0.0.1", routes[port])
            except OSError:
                return near_out.close()
            return await asyncio.gather(pump(near_in, far_out, port), pump(far_in, near_out, port))

        states[port] = ""
        return await asyncio.start_server(connect, "127.0.0.1", port)

    servers = [await listen(port) for port in routes]
    print(f"{len(servers)} cables are laid", flush=True)
    while True:
        for port in routes:
            with suppress(OSError):
                states[port] = (control / str(port)).read_text()
        await asyncio.sleep(0.05)


class Cables:
    """For some peers of a swarm, each of which is then called only through its cable."""

    def __init__(self, swarm, count):
        probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(2 * count)]
        ports = [probe.getsockname()[1] for probe in probes]
        for probe in probes:
            probe.close()
        self._folder, self._ports = swarm.folder, list(zip(ports[::2], ports[1::2], strict=True))
        swarm.spawn(lay, dict(self._ports), swarm.folder).wait_for("are laid")

    def flags(self, nth):
        outer, inner = (f"/ip4/127.0.0.1/tcp/{port}" for port in self._ports[nth])
        return ["--host_maddrs", inner, "--announce_maddrs", outer]

    def set(self, nth, state=""):
        (draft := self._folder / "cable").write_text(state)
        draft.replace(self._folder / str(self._ports[nth][0]))

    def shape(self, rtt=0.0, bytes_a_second=float("inf")):
        for nth in range(len(self._ports)):
            self.set(nth, f"{rtt / 2} {bytes_a_second}")
