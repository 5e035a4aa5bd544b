"""The servers that this one may pass steps on to. A client must not be able to make it dial, or flood, anyone else."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping

from tepals.core.frames import RawTensor
from tepals.core.messages import Step
from tepals.core.records import ServerRecord
from tepals.net.dialer import Dialer

_LEAST_PAUSE_SECONDS = 1.0  # between readings that an unknown name sets off
_MOST_HELD = 16  # steps that wait for such a reading


class Neighbours:
    def __init__(self, dialer: Dialer, read: Callable[[], Awaitable[list[ServerRecord]]]) -> None:
        """`read` gives the records of this model's other servers."""
        self._dialer, self._read = dialer, read
        self._expiry: dict[str, float] = {}
        self._held: list[tuple[str, Step, Mapping[str, RawTensor]]] = []
        self._looking: asyncio.Task[None] | None = None

    async def refresh(self) -> list[ServerRecord]:
        records = await self._read()
        # Servers are surveyed less often than their records expire, so each is trusted for a second lifetime.
        self._expiry = {record.peer: 2 * record.expires - record.issued for record in records}
        return records

    def pass_on(self, peer: str, step: Step, tensors: Mapping[str, RawTensor]) -> None:
        """This is best effort: the client has the same output, and carries it if it does not arrive."""
        if not self._send(peer, step, tensors) and len(self._held) < _MOST_HELD:
            self._held.append((peer, step, tensors))
            self._looking = self._looking or asyncio.create_task(self._look())

    def _send(self, peer: str, step: Step, tensors: Mapping[str, RawTensor]) -> bool:
        if known := self._expiry.get(peer, 0) > time.time():
            self._dialer.when_linked(peer, lambda link: link.send(step, tensors))
        return known

    async def _look(self) -> None:
        try:
            while self._held:
                began = time.monotonic()
                await self.refresh()
                held, self._held = self._held, []
                for each in held:
                    self._send(*each)
                await asyncio.sleep(max(_LEAST_PAUSE_SECONDS, 10 * (time.monotonic() - began)))
        finally:
            self._looking = None
