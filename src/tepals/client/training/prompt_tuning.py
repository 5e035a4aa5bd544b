"""Prompt tuning: trained embeddings that go before the text, and never show in the caller's outputs or masks."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from tepals.client.config import ClientConfig
from tepals.core.errors import InvalidRequestError
from tepals.model.families.introspect import CACHE_KEY, CountingCache
from tepals.model.states.inputs import check_positions


def add_prompts(base: Any, settings: ClientConfig) -> None:
    """Adds the trainable prompts to the base model, under Petals' names.

    The soft prompt starts as the embeddings of random tokens, and the deep prompts, one for each block, as zeros.
    """
    config = base.config
    length = settings.pre_seq_len
    check_positions(config, length + 1)
    words = base.get_input_embeddings()(torch.randint(config.vocab_size, (length,)))
    base.prompt_embeddings = nn.Embedding.from_pretrained(words.detach().float(), freeze=False)
    if settings.tuning_mode == "deep_ptune":
        zeros = torch.zeros(length, config.num_hidden_layers * config.hidden_size)
        base.intermediate_prompt_embeddings = nn.Embedding.from_pretrained(zeros, freeze=False)


class TunedPrompt:
    """Applies a model's tuned prompt, if it has one, to one forward call that adds tokens at `position`."""

    def __init__(self, base: Any, position: int) -> None:
        parts = base._modules
        config = base.config
        self._words, deep = (parts.get(name) for name in ("prompt_embeddings", "intermediate_prompt_embeddings"))
        self.length = 0 if self._words is None else len(self._words.weight)
        mode = None if self._words is None else "ptune" if deep is None else "deep_ptune"
        if config.tuning_mode != mode or (mode and config.pre_seq_len != self.length):
            raise InvalidRequestError("tuning_mode and pre_seq_len cannot change. Give them to from_pretrained")
        self._position = position
        self.fed = 0 if position else self.length  # only the first call of a session feeds the prompt
        self.deep: torch.Tensor | None = None  # [blocks, 1, length, hidden size]
        if deep is not None and self.fed:
            self.deep = deep.weight.view(self.length, config.num_hidden_layers, 1, -1).permute(1, 2, 0, 3)

    def mask(self, text: torch.Tensor | None) -> torch.Tensor | None:
        """The attention mask of this call's tokens: the text's, after ones for any prompt that is fed."""
        return text if text is None or not self.fed else pad(text.long(), (self.fed, 0), value=1)

    def positions(self, given: torch.Tensor | None, whole_mask: torch.Tensor | None, length: int) -> Any:
        """The position ids of this call's tokens. Padding is not counted, so each row's text follows the prompt."""
        if not self.length or (given is None and whole_mask is None):
            return given
        if given is None and whole_mask is not None:
            given = (whole_mask.cumsum(1) - 1).clamp(min=0)[:, -length:]
        assert given is not None
        own = torch.arange(self.fed, device=given.device).expand(len(given), -1)
        return torch.cat([own, given + self.length], 1)

    def before(self, decoder: Any, forward: Callable[..., Any], position_ids: torch.Tensor | None, kwargs: Any) -> Any:
        """Runs the decoder's `forward` with the prompt prepended, and removes its positions from the output."""
        if self._words is None:
            return forward(**kwargs)
        ids = kwargs.pop("input_ids", None)
        embeds = kwargs.get("inputs_embeds")
        cache = kwargs.get(CACHE_KEY)
        embeds = decoder.get_input_embeddings()(ids) if embeds is None else embeds
        if self.fed:
            embeds = torch.cat([self._words.weight.to(embeds).expand(len(embeds), -1, -1), embeds], 1)
        if (mask := kwargs.get("attention_mask")) is not None:
            kwargs["attention_mask"] = pad(mask, (self.length, 0), value=1)
        if kwargs.get("token_type_ids") is not None:
            raise InvalidRequestError("A tuned prompt has no token type, so token_type_ids cannot be used with it")
        if "position_ids" in inspect.signature(forward).parameters:
            kwargs["position_ids"] = position_ids
        held = CountingCache(partial(int, self._position + self.length - self.fed))
        output = forward(**kwargs | {"inputs_embeds": embeds, CACHE_KEY: cache and held})
        output.last_hidden_state = output.last_hidden_state[:, self.fed :]
        if output.get(CACHE_KEY) is not None:
            output[CACHE_KEY] = cache
        return output
