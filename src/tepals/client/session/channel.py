"""Joins a hop to the link to its server. Many hops, of many sessions, share one link."""

import asyncio
import secrets
import time
from collections.abc import Callable

from msgspec.structs import replace

from tepals.client.session.hop import Hop, HopState
from tepals.core.blocks import Blocks
from tepals.core.frames import Frame
from tepals.core.messages import Close, Open, Refusal
from tepals.core.routing import RemoteSpan
from tepals.net.dialer import ServerLink

_LINGER_SECONDS = 1.0


def new_key() -> bytes:
    return secrets.token_bytes(16)


class Channel:
    def __init__(
        self, link: ServerLink, request: Open, session_blocks: Blocks, takes: str = "", key_is_shared: bool = False
    ) -> None:
        span = RemoteSpan(link.peer, request.start, request.end)
        self.hop = Hop(span, session_blocks, request.session, key_is_shared, takes)
        self.link = link
        self._request = request
        self._session_blocks = session_blocks
        self._wake: Callable[[], None] = lambda: None

    def open(self, wake: Callable[[], None]) -> None:
        """Opens the hop at its server. There is no reply to wait for. `wake` is called whenever the hop has news."""
        self._wake = wake
        self.link.listeners[self.hop.key] = self
        self.link.send(self._request)
        if self.link.ended is not None:
            self.on_end()

    def fork(self, born: float, reach: int) -> "Channel":
        """An unopened channel, whose hop will start with the KV cache of this parked one."""
        request = replace(self._request, session=new_key(), born=born, source=self.hop.key, reach=reach)
        return Channel(self.link, request, self._session_blocks, self.hop.takes, self.hop.key_is_shared)

    def park(self) -> None:
        """Ends the hop but keeps its cache. It goes on listening, to hear when the server evicts that."""
        self.link.send(*self.hop.park())
        self._wake = lambda: None

    def close_after_audits(self) -> None:
        """Frees the hop's pages, but first takes the copies that an audit waits for."""
        if self.hop.is_audit_waiting and self.link.ended is None:
            self.park()
            self.hurry()
        self._close_unless_audited()

    def hurry(self) -> None:
        if frame := self.hop.hurry():
            self.link.send(*frame)

    def _close_unless_audited(self) -> None:
        if self.hop.is_audit_waiting and self.link.ended is None:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._close_unless_audited)
        else:
            self.close()

    def close(self) -> None:
        self.hop.abandon_debts()
        if self.link.listeners.pop(self.hop.key, None) is not None:
            self.link.used_at = time.monotonic()
            self.link.send(Close(self.hop.key))

    def on_frame(self, frame: Frame) -> None:
        if isinstance(frame.message, Refusal):
            self.hop.lose(*self.link.loss(frame.message))
        else:
            self.hop.receive(frame, time.monotonic())
        if self.hop.state is HopState.LOST:
            self.close()
        self._wake()

    def on_end(self) -> None:
        self.hop.lose(*self.link.loss())
        self.close()
        self._wake()
