"""When to repeat a server's work, and when two results differ by more than their precisions explain."""

from collections.abc import Iterable
from dataclasses import dataclass
from random import Random

# How far a token's output may lie from the exact one, as a share of the larger of its norms before and after the
# span. benchmarks/audits.py measures the distances for each pair; these are at least twice the usual ones.
TOLERANCES = {"float64": 0.0, "float32": 5e-4, "float16": 0.01, "bfloat16": 0.04, "int8": 0.12, "nf4": 0.6}

_MOST_EVIDENCE_A_TOKEN, _ENOUGH_EVIDENCE = 2.0, 6.0
# Rounding can strike a single token unusually hard, or send it to another expert, but no further than this.
_ROUNDING_FACTOR, _OTHER_EXPERT = 4.0, 1.0


def tolerance(precisions: Iterable[str]) -> float:
    """For a result that has been through all of these. One from a later release is taken to be the coarsest."""
    return sum(TOLERANCES[name] for name in {name if name in TOLERANCES else "nf4" for name in precisions})


def sessions_until_first_audit(rate: float, rng: Random) -> float:
    """As if the gaps had begun long ago, so that a client's first session is as likely to be audited as any."""
    return rng.triangular(0, 2 / rate - 1, 0)


def sessions_until_audit(rate: float, rng: Random) -> float:
    """The gaps average 1 / rate and cannot be foreseen, but none is more than twice that."""
    return 1 + rng.uniform(0, 2 / rate - 2)


@dataclass
class Tally:
    """Evidence that two servers disagree. It grows with each token out of tolerance, and shrinks with the rest."""

    tolerance: float
    limit: float  # one token past this is enough
    evidence: float = 0.0
    since: int | None = None  # the position at which the evidence began

    def add(self, position: int, distance: float) -> None:
        if self.disagrees:
            return
        excess = distance / self.tolerance - 1
        if distance > self.limit:
            self.evidence = _ENOUGH_EVIDENCE
        else:
            self.evidence = max(0.0, self.evidence + min(excess, _MOST_EVIDENCE_A_TOKEN))
        self.since = None if not self.evidence else position if self.since is None else min(self.since, position)

    @property
    def disagrees(self) -> bool:
        return self.evidence >= _ENOUGH_EVIDENCE

    @classmethod
    def between(cls, ours: Iterable[str], theirs: Iterable[str], has_experts: bool) -> "Tally":
        total = tolerance(ours) + tolerance(theirs)
        limit = total if total <= 2 * TOLERANCES["float32"] else _ROUNDING_FACTOR * total
        return cls(total, max(limit, _OTHER_EXPERT) if has_experts else limit)
