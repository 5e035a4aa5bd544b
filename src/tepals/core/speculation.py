"""Speculative decoding: prompt lookup, and the cost model that decides how many draft tokens are worth sending."""

from collections.abc import Sequence
from dataclasses import dataclass, field

MAX_AHEAD = 48  # unverified tokens; a sliding-window cache can be rewound by more than this
MAX_WINDOW = 8  # tokens, in a draft window that follows another

# The source of a draft: the real logits, a draft model, or else the length of the match that prompt lookup found.
LOGITS, MODEL = -1, 0
_MATCHES = (8, 4, 2, 1)
_PRIOR_ODDS = {LOGITS: 0.97, MODEL: 0.75, 8: 0.85, 4: 0.6, 2: 0.35, 1: 0.15}
_PRIOR_WEIGHT = 2.0  # in drafts
_FADING = 0.985  # for each token, so that a source that did badly is tried again some day
_ROW_COST = 0.2  # the fraction that one more token adds to the compute time of a pass
_MARGIN = 1.15  # drafts must promise this much more than they cost, as both figures are estimates
_SMOOTHING = 0.2


class Lookup:
    """Prompt lookup: drafts the token that followed the latest earlier occurrence of the text's last n-gram."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens: list[int] = []
        self._followers: dict[tuple[int, ...], int] = {}
        for token in tokens:
            self.append(token)

    def append(self, token: int) -> None:
        for length in _MATCHES:
            if len(self.tokens) >= length:
                self._followers[tuple(self.tokens[-length:])] = token
        self.tokens.append(token)

    def propose(self, drafts: Sequence[int]) -> tuple[int, int] | None:
        """The length of the match, and the token that should follow the text and `drafts`."""
        ending = (*self.tokens[-_MATCHES[0] :], *drafts)
        for length in _MATCHES:
            if len(ending) >= length and (token := self._followers.get(ending[-length:])) is not None:
                return length, token
        return None


@dataclass
class Pace:
    """The cost model for drafts: estimates of a route's latency and of acceptance rates. Times are in seconds."""

    travel: float = 0.0  # of a step, on links
    compute: float | None = None  # the rest of a lone token's trip, with any queues. So it grows with load
    upload: float = 0.0  # of each token, on the servers' uplinks
    choosing: float = 0.0  # the caller's own time, as for sampling, between the logits and the next call
    _record: dict[int, tuple[float, float]] = field(default_factory=dict)  # by source: hits and tries

    def note_trip(self, seconds: float, travel: float, tokens: int, upload: float = 0.0) -> None:
        """Updates the estimates from a step of `tokens` that took `seconds`, `travel` of them on links."""
        compute = max(seconds - travel - upload * tokens, 0.05 * seconds) / (1 + _ROW_COST * (tokens - 1))
        if self.compute is not None:  # a failover is no sign of how long the next trip will take
            compute = self.compute + _SMOOTHING * (min(compute, 3 * self.compute) - self.compute)
        self.travel, self.compute, self.upload = travel + upload, compute, upload

    def note_choosing(self, seconds: float) -> None:
        self.choosing += _SMOOTHING * (min(seconds, self.trip) - self.choosing)

    @property
    def anticipates(self) -> bool:
        """Whether to send the likeliest token while the caller is still choosing."""
        return self.odds(LOGITS) * self.choosing > (1 - self.odds(LOGITS)) * self._computing

    def note_token(self, outcomes: dict[int, bool]) -> None:
        """Updates acceptance rates. `outcomes` says, for each source that drafted this token, whether it was right."""
        record = {source: (hits * _FADING, tries * _FADING) for source, (hits, tries) in self._record.items()}
        for source, hit in outcomes.items():
            hits, tries = record.get(source, (0.0, 0.0))
            record[source] = hits + hit, tries + 1
        self._record = record

    def odds(self, source: int) -> float:
        """The estimated acceptance rate of a source's drafts."""
        hits, tries = self._record.get(source, (0.0, 0.0))
        return (hits + _PRIOR_WEIGHT * _PRIOR_ODDS[source]) / (tries + _PRIOR_WEIGHT)

    @property
    def _computing(self) -> float:
        return _ROW_COST * self.travel if self.compute is None else self.compute

    @property
    def trip(self) -> float:
        return self.travel + self._computing

    @property
    def is_far(self) -> bool:
        """Whether network latency dominates a trip, so that idle servers can take more draft windows meanwhile."""
        return self.travel > self._computing

    @property
    def gathering_seconds(self) -> float:
        """How long drafts are gathered for a draft window that follows another."""
        return min(max(self._computing, self.trip / 6), self.trip / 3)

    def is_worth_delaying_for(self, chances: Sequence[float], spent: float, seconds: float) -> bool:
        """Whether a known token should wait for one more draft, which takes `seconds` to make.

        `chances` are, for each of its drafts and then this one, the odds that all so far are right.
        """
        if self.is_far and seconds > self._computing / 4:
            return False  # it can follow in a draft window of its own
        row = _ROW_COST * self._computing + self.upload
        rate = (1 + sum(chances[:-1])) / max(self.trip + spent + row * (len(chances) - 1), 1e-9)
        return self.trip > 0 and chances[-1] > _MARGIN * rate * (seconds + row)

    def is_worth_sending_after(self, chance: float, seconds: float, opens_window: bool) -> bool:
        """Whether to make a draft while earlier draft windows are in flight. If it is right, it saves a trip."""
        cost = seconds + self.upload + self._computing * (1 if opens_window else _ROW_COST)
        return self.is_far and seconds < self.trip / 2 and chance * self.trip > cost
