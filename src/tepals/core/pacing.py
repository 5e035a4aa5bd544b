"""How many bytes of large frames a link may have on their way, so that the queues beneath it stay short.

A home's uplink has seconds of buffers, in the daemon, the kernel and the router, and whatever lies in them is ahead of
the next decode step. So, as in BBR, a link measures its delivery rate and its least round trip, and keeps only a little
more than their product in flight. That little is also how it finds out that it could go faster.
"""

import math
from collections import deque
from typing import NamedTuple

QUEUE_SECONDS = 0.08  # of bytes in flight, beyond those that fill the path

_FIRST_BYTES, _LEAST_BYTES = 128 << 10, 32 << 10
_LEAST_PIECE, _MOST_PIECE = 16 << 10, 1 << 20
_RATE_SECONDS = 3.0  # for which a delivery rate is believed, while lower ones are seen


class _Piece(NamedTuple):
    nbytes: int
    sent_at: float
    delivered: int  # the bytes that had been acknowledged when it was sent
    delivered_at: float
    is_last: bool  # nothing waited behind it, so a low rate says nothing of the link


class Pacer:
    def __init__(self) -> None:
        self.rate = 0.0  # bytes a second. 0 until a piece has been acknowledged
        self.is_measured = False  # whether the link itself has held bytes back, so that it can do no more than `rate`
        self._least_rtt = math.inf
        self._pieces = deque[_Piece]()  # in flight
        self._in_flight = 0
        self._delivered, self._delivered_at = 0, 0.0
        self._rates = deque[tuple[float, float]]()  # each with its time. They fall, so the first is the highest

    @property
    def is_idle(self) -> bool:
        return not self._pieces

    @property
    def next_piece(self) -> int:
        """The most bytes to send now, or 0."""
        window = self._window
        return 0 if self._in_flight >= window else int(min(max(window / 8, _LEAST_PIECE), _MOST_PIECE))

    @property
    def _window(self) -> float:
        window = self.rate * (self._least_rtt + QUEUE_SECONDS) if self.rate else 0.0
        return max(window, _LEAST_BYTES if self.is_measured else _FIRST_BYTES)

    def note_rtt(self, seconds: float) -> None:
        self._least_rtt = min(self._least_rtt, seconds)

    def note_sent(self, nbytes: int, now: float, *, is_last: bool) -> None:
        if self.is_idle:
            self._delivered_at = now
        self._pieces.append(_Piece(nbytes, now, self._delivered, self._delivered_at, is_last))
        self._in_flight += nbytes

    def note_acknowledged(self, now: float) -> None:
        """Notes that the oldest piece in flight has arrived."""
        piece = self._pieces.popleft()
        self._in_flight -= piece.nbytes
        self._delivered, self._delivered_at = self._delivered + piece.nbytes, now
        if self._window == _LEAST_BYTES:  # next to none of the delay is ours, so the path itself has slowed
            self._least_rtt = math.inf
        self.note_rtt(rtt := now - piece.sent_at)
        rate = (self._delivered - piece.delivered) / max(now - piece.delivered_at, 1e-4)
        if piece.is_last and rate <= self.rate:
            return
        while self._rates and self._rates[-1][0] <= rate:
            self._rates.pop()
        self._rates.append((rate, now))
        while now - self._rates[0][1] > _RATE_SECONDS:
            self._rates.popleft()
        self.is_measured |= rate < self._rates[0][0] and rtt > self._least_rtt + QUEUE_SECONDS / 2
        self.rate = self._rates[0][0]
