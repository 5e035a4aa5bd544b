"""How many prompt tokens a pass may take. More use a GPU better, and fewer keep decode steps from waiting."""

PASS_SECONDS = 0.25  # what a full pass should last, and so about the longest that a decode step waits


class PrefillBudget:
    """It follows the measured speed, between `least` and `most`. Only a lack of memory takes it lower."""

    def __init__(self, least: int, most: int) -> None:
        self.tokens = least
        self._least = least
        self._most = most

    def record(self, tokens: int, seconds: float) -> None:
        """Notes a pass with so many prompt tokens. A small one says little, as most of its time is overhead."""
        if 2 * tokens >= self.tokens:
            fitting = int(tokens * PASS_SECONDS / max(seconds, 1e-6))
            self.tokens = min(max(fitting, self._least), self._most, 2 * self.tokens)

    def shrink(self, tokens: int) -> None:
        """Notes that a pass with so many did not fit. The budget grows back as later ones succeed."""
        self.tokens = max(1, tokens // 2)
