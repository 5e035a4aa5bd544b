"""Where a generation's drafts come from: prompt lookup, and a small model that foresees the sampler's noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tepals.client.speculation.draft_model import DraftModel
from tepals.core.speculation import MODEL, Lookup, Pace

USUAL_TOP_K = 50  # transformers', for a config that samples and names none

_READ_AT_ONCE = 16  # tokens of a prompt, between looks at whether the swarm has answered
_CANDIDATES = 1024


@dataclass(frozen=True, kw_only=True)
class SamplerState:
    """How the real tokens are sampled. torch picks the token with the highest probability over an exponential draw."""

    generator: torch.Generator
    temperature: float
    top_k: int
    top_p: float


class Offer(NamedTuple):
    source: int
    odds: float
    seconds: float  # to make it
    token: int | None  # None until the model has been asked


class Guesser:
    def __init__(
        self, text: Sequence[int], pace: Pace, drafter: DraftModel | None, dice: SamplerState | None, vocabulary: int
    ) -> None:
        self._lookup, self._pace, self._drafter, self._dice = Lookup(text), pace, drafter, dice
        self._draft, self._vocabulary = drafter.begin() if drafter else None, vocabulary
        self._generator = torch.Generator()  # a copy of the real one
        self._drawn = 0  # the text's length after its draws

    def append(self, token: int, guessed: Sequence[tuple[int, int]]) -> None:
        """Takes the real token, and the source and token of each draft of it. Lookup is scored even when unused."""
        guesses = filter(None, (self._lookup.propose(()), *guessed))
        self._pace.note_token({source: guess == token for source, guess in guesses})
        self._lookup.append(token)

    def likeliest(self, logits: torch.Tensor) -> int | None:
        """None if tokens are sampled: foreseeing the draw would take as long as the draw."""
        return int(logits[0, -1].max(0).indices) if self._dice is None else None

    def restart(self) -> None:
        if self._dice is not None:
            self._generator.set_state(self._dice.generator.get_state())
            self._drawn = len(self._lookup.tokens)

    def offer(self, drafts: Sequence[int]) -> list[Offer]:
        """The drafts that could follow, the likeliest first."""
        offers = []
        if found := self._lookup.propose(drafts):
            offers.append(Offer(found[0], self._pace.odds(found[0]), 0.0, found[1]))
        if self._drafter and self._length(drafts) < self._drafter.limit:
            offers.append(Offer(MODEL, self._pace.odds(MODEL), self._drafter.seconds, None))
        return sorted(offers, key=lambda offer: -offer.odds)

    def is_behind(self, drafts: Sequence[int]) -> bool:
        if not (self._drafter and self._draft) or self._length(drafts) >= self._drafter.limit:
            return False
        return self._draft.unread([*self._lookup.tokens, *drafts]) > _READ_AT_ONCE

    def catch_up(self, drafts: Sequence[int]) -> None:
        """By a little."""
        if self._draft is not None:
            text = [*self._lookup.tokens, *drafts]
            self._draft.read(text[: len(text) - self._draft.unread(text) + _READ_AT_ONCE])

    def ask_model(self, drafts: Sequence[int]) -> int:
        assert self._draft is not None
        logits, dice = self._draft.read(text := [*self._lookup.tokens, *drafts])[: self._vocabulary], self._dice
        if dice is None:
            return int(logits.argmax())
        noise = torch.ones(self._vocabulary)
        while self._drawn <= len(text):
            noise.exponential_(generator=self._generator)
            self._drawn += 1
        best = logits.float().topk(min(dice.top_k or _CANDIDATES, len(logits)))
        odds = (best.values / dice.temperature).softmax(0)
        odds[odds.cumsum(0) - odds >= max(dice.top_p, 1e-9)] = 0
        return int(best.indices[(odds / noise[best.indices]).argmax()])

    def close(self) -> None:
        if self._drafter and self._draft:
            self._drafter.end(self._draft)

    def _length(self, drafts: Sequence[int]) -> int:
        return len(self._lookup.tokens) + len(drafts)
