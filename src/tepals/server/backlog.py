"""Counts the bytes of the work that waits at a server."""

from collections import Counter

from tepals.core.messages import Fault, RefusedError


class Backlog:
    """Backpressure: refuses more work once a peer has over `each` bytes waiting, or all peers have over `total`."""

    def __init__(self, each: int, total: int) -> None:
        self.total = 0
        self.most = total
        self._each = each
        self._by_peer = Counter[str]()

    def add(self, peer: str, nbytes: int) -> None:
        if self._by_peer[peer] > self._each or self.total > self.most:
            raise RefusedError(Fault.BUSY, "too much work is waiting")
        self._by_peer[peer] += nbytes
        self.total += nbytes

    def remove(self, peer: str, nbytes: int) -> None:
        self._by_peer[peer] -= nbytes
        self.total -= nbytes
        if not self._by_peer[peer]:
            del self._by_peer[peer]
