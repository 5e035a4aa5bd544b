"""Samples tokens. Each sequence has its own random generator, so concurrent ones cannot disturb a seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tepals.client.speculation.proposers import USUAL_TOP_K, SamplerState

_MIN_TEMPERATURE = 1e-5  # below it, dividing could overflow, and sampling is as good as greedy


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # as in transformers: it scales, and counts the prompt
    presence_penalty: float = 0.0  # as OpenAI's: they subtract, and count only new tokens
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    @classmethod
    def of(cls, generation_config: Any) -> Self:
        """The settings that a model's generation config recommends."""
        names = [
            "repetition_penalty",
            *(["temperature", "top_k", "top_p", "min_p"] * bool(generation_config.do_sample)),
        ]
        given = {name: value for name in names if (value := getattr(generation_config, name, None)) is not None}
        usual: dict[str, Any] = {"top_k": USUAL_TOP_K} if generation_config.do_sample else {"temperature": 0.0}
        return cls(**usual | given)


class Sampler:
    """Samples one sequence. With a seed, it draws as transformers does after `torch.manual_seed`."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._prompt = list(prompt)
        self._chosen: list[int] = []
        self._biased = torch.tensor(list(sampling.logit_bias), dtype=torch.long)
        self._biases = torch.tensor(list(sampling.logit_bias.values()), dtype=torch.float32)
        self._generator = torch.Generator()
        self._generator.seed() if sampling.seed is None else self._generator.manual_seed(sampling.seed % 2**64)
        self._filters: list[Any] = [
            *([TopKLogitsWarper(sampling.top_k)] if sampling.top_k > 0 else []),
            *([TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []),
            *([MinPLogitsWarper(sampling.min_p)] if sampling.min_p > 0 else []),
        ]

    @property
    def state(self) -> SamplerState | None:
        """What speculative decoding needs to draw as this sampler will. None when decoding is greedy."""
        if (how := self._sampling).temperature < _MIN_TEMPERATURE:
            return None
        return SamplerState(
            generator=self._generator, temperature=how.temperature, top_k=max(0, how.top_k), top_p=how.top_p
        )

    def choose(self, logits: torch.Tensor, allowed: torch.Tensor | None = None) -> int:
        """Picks the next token, among those that the mask `allowed` permits."""
        scores = self._adjusted(logits.to(torch.float32, copy=True))
        if allowed is not None:
            scores.masked_fill_(~allowed[: len(scores)], -torch.inf)
        if self._sampling.temperature < _MIN_TEMPERATURE:
            token = int(scores.argmax())
        else:
            scores = scores[None] / self._sampling.temperature
            for narrow in self._filters:
                scores = narrow(None, scores)
            token = int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
        self._chosen.append(token)
        return token

    def _adjusted(self, scores: torch.Tensor) -> torch.Tensor:
        """Applies the logit bias and the penalties."""
        sampling = self._sampling
        if sampling.logit_bias:
            scores.index_add_(0, self._biased, self._biases)
        if sampling.repetition_penalty != 1:
            penalise: Any = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
            scores = penalise(torch.tensor([self._prompt + self._chosen]), scores[None])[0]
        if self._chosen and (sampling.presence_penalty or sampling.frequency_penalty):
            tokens, counts = torch.tensor(self._chosen).unique(return_counts=True)
            scores[tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return scores
