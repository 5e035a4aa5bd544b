"""Turns the options of a generation into a lookahead on its cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from tepals.client.hf.cache import RemoteCache
from tepals.client.speculation.draft_model import DraftModel
from tepals.client.speculation.lookahead import Lookahead, speculator_of
from tepals.client.speculation.proposers import Guesser, SamplerState
from tepals.core.errors import InvalidRequestError
from tepals.core.speculation import MAX_AHEAD

_VOCABULARY_SLACK = 1024  # models with one tokenizer may pad their heads differently


@dataclass(frozen=True)
class Drafting:
    """Prompt lookup, and a model too if there is a `drafter`."""

    drafter: DraftModel | None = None
    most: int = MAX_AHEAD  # drafts ahead of the text; 0 turns both off

    @classmethod
    def asked(cls, model: Any, assistant: Any, most: Any, looks_up: bool) -> Self:
        if most is not None and (not isinstance(most, int) or most < 1):
            raise InvalidRequestError(f"The number of drafted tokens is {most!r}, but must be a count, from 1 up")
        speculator = speculator_of(model.remote_blocks.sequence_manager)
        drafter = speculator.usual_drafter if assistant is None else speculator.drafter_for(assistant)
        if drafter is not None:
            check_vocabulary(drafter, model.config)
        return cls(drafter, (most or MAX_AHEAD) if drafter or looks_up else 0)


NO_DRAFTS = Drafting(most=0)


def check_vocabulary(drafter: DraftModel, config: Any) -> None:
    if abs(drafter.vocabulary - config.vocab_size) > _VOCABULARY_SLACK:
        raise InvalidRequestError(
            f"The draft model has {drafter.vocabulary} tokens, and this one {config.vocab_size}. "
            "Choose one with the same tokenizer"
        )


@contextmanager
def looking_ahead(
    model: Any, cache: Any, drafting: Drafting, text: Sequence[int], dice: SamplerState | None, end: int
) -> Iterator[None]:
    """`text` is the prompt, and the last token to be fed is before position `end`."""
    # Any other cache would have to be replayed after each wrong draft.
    if (dice and not drafting.most) or not isinstance(cache, RemoteCache) or not model.config.paged:
        yield
        return
    vocabulary, pace = model.config.vocab_size, speculator_of(cache.session.sequence_manager).pace
    guesser = Guesser(text if drafting.most else (), pace, drafting.drafter, dice, vocabulary)
    cache.lookahead = Lookahead(cache.session, model.embed_tokens_at, guesser, pace, end, drafting.most)
    try:
        yield
    finally:
        cache.lookahead.close()
        cache.lookahead = None
