"""Whose claim to a server's pages is better.

Age decides. It comes from the client, so every server ranks sessions alike, the oldest in the swarm never waits, and no
circle of sessions can wait on each other. But a client can lie about age, so it counts only within limits: beyond an
equal share of the pages, it counts only for a peer's oldest session, and not at all once another peer has waited long.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

STARVING_SECONDS = 5.0
DEMOTED_SECONDS = 60.0

Rank = tuple[bool, float, bytes]  # the lower, the better


class Claim(NamedTuple):
    born: float
    key: bytes
    peer: str
    pages: int  # that it holds, or will once its step has run
    waited: float  # for pages, in seconds


class Fairness:
    def __init__(self) -> None:
        self._demoted_until: dict[str, float] = {}

    def rank(self, claims: Iterable[Claim], total: int, now: float) -> dict[bytes, Rank]:
        claims, held = sorted(claims), Counter[str]()
        share, excess = total / max(1, len({claim.peer for claim in claims if claim.pages})), set()
        for claim in claims:
            if held[claim.peer] and held[claim.peer] + claim.pages > share:
                excess.add(claim.key)
            held[claim.peer] += claim.pages
        demoted = self._demoted_until = {peer: until for peer, until in self._demoted_until.items() if until > now}
        modest = (claim for claim in claims if claim.key not in excess and claim.pages <= share)
        for starving in {claim.peer for claim in modest if claim.waited > STARVING_SECONDS} - demoted.keys():
            greedy = (peer for peer, pages in held.items() if pages > share and peer != starving)
            demoted |= dict.fromkeys(greedy, now + DEMOTED_SECONDS)
        return {claim.key: (claim.key in excess or claim.peer in demoted, claim.born, claim.key) for claim in claims}
