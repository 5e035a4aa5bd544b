"""The statistics of audits: when to repeat a server's work, and when results differ by more than rounding explains."""

from collections.abc import Iterable
from dataclasses import dataclass
from random import Random

# The allowed distance of a token's output from the exact one, relative to the larger of its norms before and after the
# span. benchmarks/audits.py measures the distances for each pair; these are at least twice the usual ones.
TOLERANCES = {"float64": 0.0, "float32": 5e-4, "float16": 0.01, "bfloat16": 0.04, "int8": 0.12, "nf4": 0.6}

_MOST_EVIDENCE_A_TOKEN, _ENOUGH_EVIDENCE = 2.0, 6.0
# Limits on one token's distance: an unlucky rounding error (in tolerances), and being routed to another MoE expert.
_ROUNDING_FACTOR, _OTHER_EXPERT = 4.0, 1.0

NUDGE_PAIRS = 3  # that are tried before a disagreement on a mixture of experts (MoE) stands
_LARGEST_NUDGE = 0.06  # with more, a witness could differ from itself as much as from a server of other weights


def tolerance(precisions: Iterable[str]) -> float:
    """The allowed distance of a result computed in all these precisions. An unknown one counts as the coarsest."""
    return sum(TOLERANCES[name] for name in {name if name in TOLERANCES else "nf4" for name in precisions})


def nudge_size(allowed: float) -> float:
    """The relative change to a witness's inputs that stands in for rounding, where the distance `allowed` applies."""
    return min(allowed / 2, _LARGEST_NUDGE)


def sessions_until_first_audit(rate: float, rng: Random) -> float:
    """Draws the wait for a client's first audit, such that its first session is as likely to be audited as any."""
    return rng.triangular(0, 2 / rate - 1, 0)


def sessions_until_audit(rate: float, rng: Random) -> float:
    """Draws the gap between audits. It averages 1 / rate and cannot be foreseen, but is never over twice that."""
    return 1 + rng.uniform(0, 2 / rate - 2)


@dataclass
class Tally:
    """A CUSUM test of whether two servers disagree. Tokens out of tolerance add evidence, and the rest remove it."""

    tolerance: float
    limit: float  # a single token at a greater distance proves disagreement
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
        """A tally for two servers that compute in these precisions."""
        total = tolerance(ours) + tolerance(theirs)
        limit = total if total <= 2 * TOLERANCES["float32"] else _ROUNDING_FACTOR * total
        return cls(total, max(limit, _OTHER_EXPERT) if has_experts else limit)
