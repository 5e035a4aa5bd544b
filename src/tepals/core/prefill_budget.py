"""How many prompt tokens a pass may take. More use a GPU better, and fewer keep decode steps from waiting."""

import math

PASS_SECONDS = 0.25  # what a full pass should last, and so about the longest that a decode step waits
_REGROWTH = 1.02


class PrefillBudget:
    """It follows the measured speed, between `least` and `most`. Only a lack of memory takes it lower."""

    def __init__(self, least: int, most: int) -> None:
        self.tokens = least
        self._least = least
        self._most = most
        self._fitting = math.inf  # what memory is thought to allow

    def record(self, tokens: int, seconds: float) -> None:
        """Notes a pass with so many prompt tokens. A small one says little, as most of its time is overhead."""
        if 2 * tokens >= self.tokens:
            timely = tokens * PASS_SECONDS / max(seconds, 1e-6)
            self._fitting *= _REGROWTH
            self.tokens = int(min(max(timely, self._least), self._most, 2 * self.tokens, self._fitting))

    def shrink(self, tokens: int) -> None:
        """Notes that a pass with so many did not fit. The budget grows back slowly, as later ones succeed."""
        self.tokens = self._fitting = max(1, tokens // 2)
