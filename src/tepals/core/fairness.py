"""Orders sessions for KV-cache admission and preemption.

The older session has priority; `scheduler.py` says why that avoids deadlock. But age comes from the client, which can
lie, so it counts only within a quota: an equal part of the pages for each peer. Beyond its quota, only a peer's oldest
session keeps its priority. If another peer starves, even that one is demoted for a while.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

STARVING_SECONDS = 5.0
DEMOTED_SECONDS = 60.0

Priority = tuple[bool, float, bytes]  # (demoted, born, key); the lowest value goes first


class PageDemand(NamedTuple):
    """What one session asks of the cache. These sort oldest first."""

    born: float
    key: bytes
    peer: str
    pages: int  # that it holds, or will once its step has run
    waited: float  # for pages, in seconds


class Fairness:
    """Computes priorities, and remembers which peers are demoted."""

    def __init__(self) -> None:
        self._demoted_until: dict[str, float] = {}

    def priorities(self, demands: Iterable[PageDemand], total: int, now: float) -> dict[bytes, Priority]:
        """Each session's priority, by its key, in a cache of `total` pages."""
        demands = sorted(demands)
        quota = total / max(1, len({demand.peer for demand in demands if demand.pages}))
        held = Counter[str]()
        excess = set()
        for demand in demands:
            if held[demand.peer] and held[demand.peer] + demand.pages > quota:
                excess.add(demand.key)
            held[demand.peer] += demand.pages
        demoted = self._demoted_until = {peer: until for peer, until in self._demoted_until.items() if until > now}
        within_quota = (demand for demand in demands if demand.key not in excess and demand.pages <= quota)
        for starving in {demand.peer for demand in within_quota if demand.waited > STARVING_SECONDS} - demoted.keys():
            over_quota = (peer for peer, pages in held.items() if pages > quota and peer != starving)
            demoted |= dict.fromkeys(over_quota, now + DEMOTED_SECONDS)
        return {each.key: (each.key in excess or each.peer in demoted, each.born, each.key) for each in demands}
