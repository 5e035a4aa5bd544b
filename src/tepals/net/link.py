"""A link: one libp2p stream that carries frames both ways, for all the sessions between two peers."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Mapping

from tepals.core.errors import NetworkError, ProtocolError
from tepals.core.frames import NO_TENSORS, Frame, FrameReader, encode_frame
from tepals.core.limits import MAX_FRAMES_A_SECOND, MAX_HEADER_BYTES, MAX_UNSENT_BYTES
from tepals.core.messages import Goodbye, Heartbeat, Message, Ping, Pong
from tepals.core.sanitize import one_line
from tepals.core.tensors import RawTensor

TICK_SECONDS = 0.5
HEARTBEAT_TICKS = 2
_READ_BYTES = 1 << 20
_JOINED_BYTES = 256 << 10  # smaller buffers are joined for writing, as the transport has an overhead for each
_BURST = 500  # frames

FrameHandler = Callable[[Frame], Awaitable[None] | None]


class Link:
    """Sends and receives frames on a stream, answers pings, and detects a dead peer by heartbeats."""

    def __init__(
        self,
        peer: str,
        stream: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        *,
        patience: float,
        max_unsent: float = math.inf,
    ) -> None:
        """The link ends if the peer is silent for `patience` seconds, or leaves `max_unsent` bytes unread."""
        self.peer = peer
        self.ended: str | None = None  # why, once it has
        self.parted = False  # whether it ended with the peer's goodbye
        self._reader, self._writer = stream
        self._patience = patience
        self._max_unsent = max_unsent
        self._outbox: list[bytes | bytearray] = []
        self.max_idle = math.inf  # seconds for which it may carry nothing but heartbeats
        self._frames = FrameReader()
        self._quiet_ticks = 0  # since anything was sent
        self._silent_ticks = 0  # since anything was received
        self._idle_ticks = 0  # since a frame other than a heartbeat went either way
        self._is_paused = False
        self._nonces = itertools.count()
        self._pings: dict[int, asyncio.Event] = {}

    def send(self, message: Message, tensors: Mapping[str, RawTensor] = NO_TENSORS) -> None:
        """Queues a frame. Those of one iteration of the event loop leave together, so a batch arrives as a batch."""
        if self.ended is None:
            if not isinstance(message, Heartbeat):
                self._idle_ticks = 0
            if not self._outbox:
                asyncio.get_running_loop().call_soon(self._flush)
            self._outbox += encode_frame(Frame(message, tensors))

    async def ping(self, ballast: Mapping[str, RawTensor] = NO_TENSORS) -> float:
        """Measures the round trip, in seconds. Any `ballast` is carried one way, to measure bandwidth."""
        nonce = next(self._nonces)
        began = time.monotonic()
        self._pings[nonce] = asyncio.Event()
        try:
            self.send(Ping(nonce), ballast)
            if self.ended is None:
                await asyncio.wait_for(self._pings[nonce].wait(), 2 * self._patience)
        except TimeoutError:
            raise NetworkError("it does not answer a ping") from None
        finally:
            del self._pings[nonce]
        if self.ended is not None:
            raise NetworkError(self.ended)
        return time.monotonic() - began

    @property
    def arriving_bytes(self) -> int:
        """The bytes that it holds of a frame that has arrived in part."""
        return len(self._frames) if self.ended is None else 0

    async def run(self, on_frame: FrameHandler, on_partial: Callable[[], None] = lambda: None) -> None:
        """Delivers frames, in order, until the link ends. `on_partial` is called whenever a large one has grown.

        If `on_frame` returns an awaitable, the link reads nothing more until that is done.
        """
        ticker = asyncio.create_task(self._tick())
        count = itertools.count(1)
        burst_began = time.monotonic()
        try:
            while self.ended is None and (data := await self._reader.read(_READ_BYTES)):
                self._silent_ticks = 0
                for frame in self._frames.feed(data):
                    if (handling := self._deliver(frame, on_frame)) is not None:
                        await self._pause_for(handling)
                    if next(count) % _BURST == 0:  # a flood yields the event loop, and meets TCP's backpressure
                        rest = burst_began + _BURST / MAX_FRAMES_A_SECOND - time.monotonic()
                        await self._pause_for(asyncio.sleep(rest))
                        burst_began = time.monotonic()
                if len(self._frames) > MAX_HEADER_BYTES:
                    on_partial()
            self._end("the connection was lost")
        except ProtocolError as error:
            self.close(str(error))
        except OSError:
            self._end("the connection was lost")
        finally:
            ticker.cancel()
            self.close("the peer is stopping")

    def close(self, reason: str) -> None:
        self.send(Goodbye(reason))
        self._flush()
        self._end(reason)

    async def _pause_for(self, wait: Awaitable[None]) -> None:
        """Heartbeats go unread meanwhile, so the time does not count as the peer's silence."""
        self._is_paused = True
        await wait
        self._is_paused = False

    def _deliver(self, frame: Frame, on_frame: FrameHandler) -> Awaitable[None] | None:
        if isinstance(frame.message, Heartbeat):
            return None
        self._idle_ticks = 0
        match frame.message:
            case Ping(nonce):
                if self._writer.transport.get_write_buffer_size() < MAX_UNSENT_BYTES:
                    self.send(Pong(nonce))
            case Pong(nonce):
                if nonce in self._pings:
                    self._pings[nonce].set()
            case Goodbye(reason):
                self.parted = True
                self._end(reason)
            case _ if self.ended is None:
                return on_frame(frame)
        return None

    def _flush(self) -> None:
        buffers, self._outbox = self._outbox, []
        if buffers and not self._writer.is_closing():
            if max(map(len, buffers)) < _JOINED_BYTES:
                self._writer.write(b"".join(buffers))
            else:
                self._writer.writelines(buffers)  # uvloop sends them without a copy
            self._quiet_ticks = 0
            if self._writer.transport.get_write_buffer_size() > self._max_unsent:
                self._end("it does not read what it is sent")

    def _end(self, reason: str) -> None:
        if self.ended is None:
            self.ended = one_line(reason)
            # A graceful close would wait for ever on a peer that has stopped reading.
            self._writer.transport.abort()
            for ping in self._pings.values():
                ping.set()

    async def _tick(self) -> None:
        # Silence is counted in our own ticks, so the time that this process was suspended is not held against the peer.
        while self._silent_ticks * TICK_SECONDS <= self._patience:
            await asyncio.sleep(TICK_SECONDS)
            self._silent_ticks += not self._is_paused
            self._quiet_ticks += 1
            self._idle_ticks += 1
            if self._idle_ticks * TICK_SECONDS > self.max_idle:
                self.close("the link is idle")
            elif self._quiet_ticks >= HEARTBEAT_TICKS:
                self.send(Heartbeat())
        self.close(f"no heartbeat for {self._patience:g} s")
