"""Sends large frames in pieces, at the pace of a link and by the classes of all the links that share an uplink."""

import time
from collections import deque
from collections.abc import Callable

from tepals.core.frames import Frame
from tepals.core.messages import Piece
from tepals.core.outbox import Delivered, Lane, Queue
from tepals.core.pacing import Pacer
from tepals.core.tensors import RawTensor

_COPY_SECONDS = 0.5  # copies get a piece this often even behind prefill, so that they never stop
_RATE_SECONDS = 600.0


class Uplink:
    """What a peer's links share."""

    def __init__(self) -> None:
        self.senders: set[Sender] = set()  # those with something to send, or in flight
        self._rate, self._rate_at = 0.0, 0.0

    @property
    def rate(self) -> float:
        """The bytes a second at which a link was lately held back, or 0 if none has been."""
        return self._rate if time.monotonic() - self._rate_at < _RATE_SECONDS else 0.0

    @property
    def copy_bytes(self) -> int:
        return sum(sender.queues[Lane.COPIES].nbytes for sender in self.senders)

    def note_rates(self) -> None:
        if rate := sum(each.pacer.rate for each in self.senders if each.pacer.is_measured and not each.pacer.is_idle):
            self._rate, self._rate_at = rate, time.monotonic()


class Sender:
    """One link's large frames."""

    def __init__(self, uplink: Uplink, write: Callable[[Frame], None]) -> None:
        self.queues = {lane: Queue() for lane in Lane}
        self.pacer = Pacer()
        self._uplink = uplink
        self._write = write
        self._unacknowledged = deque[tuple[Lane, list[Delivered]]]()  # for each piece in flight
        self._copied_at = 0.0

    @property
    def nbytes(self) -> int:
        return sum(queue.nbytes for queue in self.queues.values())

    @property
    def has_bulk(self) -> bool:
        return bool(self.queues[Lane.BULK]) or any(lane is Lane.BULK for lane, _ in self._unacknowledged)

    def pump(self) -> None:
        """Sends all that may go now."""
        now = time.monotonic()
        while (most := self.pacer.next_piece) and (lane := self._next_lane(now)) is not None:
            piece, callbacks = self.queues[lane].take(most)
            self._copied_at = now if lane is Lane.COPIES else self._copied_at
            self._write(Frame(Piece(lane.value), {"bytes": RawTensor("uint8", (len(piece),), piece)}))
            self.pacer.note_sent(len(piece), now, is_last=self._next_lane(now) is None)
            self._unacknowledged.append((lane, callbacks))
        if self._unacknowledged or any(self.queues.values()):
            self._uplink.senders.add(self)
        else:
            self._uplink.senders.discard(self)

    def on_acknowledged(self) -> bool:
        """Returns whether there was a piece to acknowledge."""
        if not self._unacknowledged:
            return False
        self.pacer.note_acknowledged(time.monotonic())
        lane, callbacks = self._unacknowledged.popleft()
        for callback in callbacks:
            callback(True)
        frees_copies = lane is Lane.BULK and not self.has_bulk
        for sender in list(self._uplink.senders) if frees_copies else [self]:
            sender.pump()
        self._uplink.note_rates()
        return True

    def stop(self) -> None:
        self._uplink.senders.discard(self)
        while self._unacknowledged:
            for callback in self._unacknowledged.popleft()[1]:
                callback(False)
        for queue in self.queues.values():
            queue.clear()

    def _next_lane(self, now: float) -> Lane | None:
        bulk, copies = self.queues[Lane.BULK], self.queues[Lane.COPIES]
        if copies and now - self._copied_at > _COPY_SECONDS:
            return Lane.COPIES
        if bulk:
            return Lane.BULK
        return Lane.COPIES if copies and not any(sender.has_bulk for sender in self._uplink.senders) else None
