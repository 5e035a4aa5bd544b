"""Speculation, beneath the model's forward: guessed tokens are sent ahead, so that their outputs are waiting.

Whatever chooses tokens goes on calling the model with one at a time, and so draws once for each. An output is used only
if it was computed for the very input that the call brings. Drafts can therefore change nothing but the time.
"""

import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tepals.client.session.pipeline import Errand
from tepals.client.session.session import InferenceSession
from tepals.client.speculation.draft_model import DraftModel
from tepals.client.speculation.proposers import Guesser, Offer
from tepals.client.swarm.manager import RemoteSequenceManager
from tepals.core.errors import InvalidRequestError, PrecisionError
from tepals.core.limits import MAX_STEPS_IN_FLIGHT
from tepals.core.speculation import LOGITS, MAX_AHEAD, MAX_WINDOW, Pace
from tepals.model.families.traits import short_rope_limit
from tepals.model.states.inputs import Inputs

Embed = Callable[[Sequence[int], int], torch.Tensor]  # what the first block is fed for these tokens, from this position


@dataclass
class Speculator:
    """What one model's generations share."""

    pace: Pace = field(default_factory=Pace)
    usual_drafter: DraftModel | None = None
    _latest: tuple[Any, DraftModel] | None = None

    def drafter_for(self, assistant: Any) -> DraftModel:
        if self._latest is None or self._latest[0] is not assistant:
            self._latest, self.pace = (assistant, DraftModel.of(assistant)), Pace()
        return self._latest[1]


_SPECULATORS = WeakKeyDictionary[RemoteSequenceManager, Speculator]()


def speculator_of(manager: RemoteSequenceManager) -> Speculator:
    return _SPECULATORS.setdefault(manager, Speculator())


@dataclass
class _Guess:
    token: int
    source: int | None  # None for the token that a window begins with, when nothing was ahead
    odds: float
    errand: Errand | None = None  # None until it is sent
    hidden: torch.Tensor | None = None
    place: int = 0  # in its errand


class Lookahead:
    def __init__(
        self, session: InferenceSession, embed: Embed, guesser: Guesser, pace: Pace, end: int, most: int
    ) -> None:
        """Nothing is sent for position `end` or later, nor more than `most` drafts at a time."""
        self._session, self._embed, self._guesser, self._pace = session, embed, guesser, pace
        config = session.sequence_manager.config
        self._end = min(end, session.max_length or end, short_rope_limit(config) or config.max_position_embeddings)
        self._most, self._ahead = min(most, MAX_AHEAD), deque[_Guess]()
        self._expected: int | None = None  # the position of the next call, if it continues the last
        self._known = 0  # 1 while the first of those ahead is the token of a call, and so no longer a guess
        self._likeliest: tuple[int, float] | None = None  # by the latest logits, and when they were returned
        self._overruled: list[tuple[int, int]] = []  # the draft that they displaced, which is still to be scored
        self._gathering_since = 0.0

    def step(self, token: int | None, hidden: torch.Tensor) -> torch.Tensor | None:
        """The output for one token. None if the call, such as the prompt's, must be an ordinary step."""
        session, ahead = self._session, self._ahead
        expected, self._expected = self._expected, session.position + hidden.shape[1]
        if token is None or expected != session.position or not session.is_plain or session.position >= self._end:
            self._drop()
            return None
        guessed, self._overruled = [*self._overruled, *self._next_draft()], []
        if (likeliest := self._likeliest) is not None:
            guessed.append((LOGITS, likeliest[0]))
            self._pace.note_choosing(time.perf_counter() - likeliest[1])
        self._guesser.append(token, guessed)
        self._likeliest, self._known = None, 1
        try:
            if not ahead or ahead[0].token != token:
                self._restart(token, hidden)
            elif ahead[0].hidden is None:
                self._send(hidden)
            elif not _is_same(ahead[0].hidden, hidden.cpu()):
                self._restart(token, hidden)
            return self._output()
        except (InvalidRequestError, PrecisionError):  # perhaps only the drafts were too many, or overflowed
            self._drop()
            self._end = 0
            return None

    def anticipate(self, logits: torch.Tensor) -> None:
        """Sends the likeliest token at once, so that the time which the caller takes to choose is hidden too."""
        session, self._known = self._session, 0
        if session.position != self._expected or session.position >= self._end or not session.is_plain:
            return
        if (token := self._guesser.likeliest(logits)) is None:
            return
        if self._pace.anticipates and not (self._ahead and self._ahead[0].token == token):
            self._overruled = self._next_draft()
            self._restart(token, None)
        self._likeliest = token, time.perf_counter()

    def close(self) -> None:
        self._drop()
        self._guesser.close()

    def _next_draft(self) -> list[tuple[int, int]]:
        """Its source and token, if there is one."""
        return [(each.source, each.token) for each in itertools.islice(self._ahead, 1) if each.source is not None]

    def _drop(self) -> None:
        if any(guess.errand for guess in self._ahead):
            self._session.drop_ahead()
        self._ahead.clear()

    def _restart(self, token: int, hidden: torch.Tensor | None) -> None:
        self._drop()
        self._guesser.restart()
        self._ahead.append(_Guess(token, None, 1.0))
        if self._pace.compute is None:
            self._pace.travel = self._session.travel_seconds
        began = time.perf_counter()
        while offer := self._best(
            lambda chances, seconds: self._pace.holds_up_for(chances, time.perf_counter() - began, seconds)
        ):
            if offer.token is None and self._guesser.is_behind(self._drafts()):
                break
            self._add(offer)
        self._send(hidden)

    def _output(self) -> torch.Tensor:
        errand = self._ahead[0].errand
        assert errand is not None
        while not errand.outputs.done() and self._work():
            pass
        (outputs,), guess = self._session.wait_for(errand), self._ahead.popleft()
        if guess.source is None:
            self._pace.note_trip(errand.seconds, self._session.travel_seconds, outputs.shape[1])
        self._session.accept()
        return outputs[:, guess.place : guess.place + 1]

    def _work(self) -> bool:
        """Does a little, while the swarm is busy. False if there is nothing to do."""
        pace, unsent = self._pace, sum(guess.errand is None for guess in self._ahead)
        if len({guess.errand for guess in self._ahead}) - bool(unsent) >= MAX_STEPS_IN_FLIGHT - 1:
            return False
        offer = self._best(lambda chances, seconds: pace.follows_with(chances[-1], seconds, not unsent))
        is_due = unsent >= MAX_WINDOW or time.perf_counter() - self._gathering_since > pace.gathering_seconds
        if unsent and (offer is None or is_due):
            self._send(None)
        elif offer is None or (offer.token is None and self._guesser.is_behind(self._drafts())):
            return self._catch_up(wanted=offer is not None)
        else:
            self._gathering_since = self._gathering_since if unsent else time.perf_counter()
            self._add(offer)
        return True

    def _catch_up(self, wanted: bool) -> bool:
        """The drafter reads the prompt only if its drafts would then be used."""
        offers = (offer for offer in self._guesser.offer(()) if offer.token is None and self._most)
        wanted = wanted or any(self._pace.holds_up_for([offer.odds], 0.0, offer.seconds) for offer in offers)
        if wanted := wanted and self._guesser.is_behind(self._drafts()):
            self._guesser.catch_up(self._drafts())
        return wanted

    def _drafts(self) -> list[int]:
        return [guess.token for guess in itertools.islice(self._ahead, self._known, None)]

    def _best(self, is_worth: Callable[[list[float], float], bool]) -> Offer | None:
        if len(self._ahead) > self._most or self._session.position + len(self._ahead) >= self._end:
            return None
        odds = [guess.odds for guess in itertools.islice(self._ahead, 1, None)]
        for offer in self._guesser.offer(self._drafts()):
            if is_worth(chances := list(itertools.accumulate([*odds, offer.odds], operator.mul)), offer.seconds):
                return offer
            if self._pace.follows_with(chances[-1], offer.seconds, False):
                break  # a worse draft must not take the place of one that can be made in a moment
        return None

    def _add(self, offer: Offer) -> None:
        token = self._guesser.ask_model(self._drafts()) if offer.token is None else offer.token
        self._ahead.append(_Guess(token, offer.source, offer.odds))

    def _send(self, known: torch.Tensor | None) -> None:
        """Sends all that are unsent, as one window. `known` is the input for the first, if that is this call's."""
        unsent = [guess for guess in self._ahead if guess.errand is None]
        skipped, parts = len(self._ahead) - len(unsent), [] if known is None else [known.detach().to("cpu", copy=True)]
        if drafts := [guess.token for guess in unsent[len(parts) :]]:
            parts.append(self._embed(drafts, self._session.position + skipped + len(parts)).cpu())
        hidden = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        errand = self._session.send_ahead(Inputs(hidden), skipped)
        for place, guess in enumerate(unsent):
            guess.errand, guess.place, guess.hidden = errand, place, hidden[:, place : place + 1]


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A projection of the embeddings may round otherwise in a longer window."""
    return torch.equal(a, b) or torch.allclose(a, b, atol=1e-6)
