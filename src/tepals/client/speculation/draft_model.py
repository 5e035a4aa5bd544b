"""A small local model that guesses the next tokens. It can change no output, so nothing here needs to be exact."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedModel

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.pages import pages_for
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.checkpoint.partial_load import load_pruned
from tepals.model.families.introspect import language_model_class
from tepals.model.families.traits import Family, is_fusable
from tepals.model.linear.autotune import HEAD_WORKLOAD, linear_places, tune
from tepals.model.runners.fused import FusedBlocks
from tepals.model.span import Span, SpanSettings
from tepals.model.states.inputs import Inputs

MAX_TOKENS = 16384  # of a text that it drafts for


class _Stock:
    """Any model, as it is."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache = model, DynamicCache()

    def fresh(self) -> "_Stock":
        return _Stock(self._model)

    def logits(self, tokens: Sequence[int], position: int) -> torch.Tensor:
        if extra := self._cache.get_seq_length() - position:
            self._cache.crop(-extra)
        ids = torch.tensor([tokens], device=self._model.device)
        with torch.random.fork_rng(enabled=self._model.training):  # its dropout must not use up the sampler's draws
            logits = self._model(input_ids=ids, cache=self._cache, use_cache=True).logits
        return torch.as_tensor(logits[0, -1]).cpu()


class _Tuned:
    """A copy of a model with Llama's layout, on the kernels that servers use."""

    def __init__(self, span: Span, embed: nn.Module, finish: nn.Module) -> None:
        self._span, self._embed, self._finish = span, embed, finish
        span.capture()

    @classmethod
    def of(cls, model: Any) -> Self:
        decoder, config = model.base_model, model.config
        stack, finish = FusedBlocks(decoder.rotary_emb, decoder.layers), nn.Sequential(decoder.norm, model.lm_head)
        for part in stack, finish:
            tune(part, f"draft {config.model_type} {config.name_or_path}", HEAD_WORKLOAD)
        settings = SpanSettings(
            blocks=Blocks(0, len(stack.held)),
            devices=(model.device,),
            dtype=model.dtype,
            cache_tokens=min(MAX_TOKENS, config.max_position_embeddings),
        )
        family = Family(cache="paged", pads=True, results=0)
        return cls(Span(config, settings, family, stack, Counter()), decoder.embed_tokens, finish)

    def fresh(self) -> "_Tuned":
        span = self._span
        return _Tuned(Span(span.config, span.settings, span.family, span.stack, Counter()), self._embed, self._finish)

    def logits(self, tokens: Sequence[int], position: int) -> torch.Tensor:
        table = [list(range(pages_for(position + len(tokens))))]
        segment = Segment(Inputs(self._embed(torch.tensor([tokens]))), position, table)
        return torch.as_tensor(self._finish(self._span.run([segment], self._span.settings.blocks)[0][0, -1:]))[0]


class Draft:
    """A drafter's reading of one text."""

    def __init__(self, drafter: "DraftModel", runner: _Stock | _Tuned) -> None:
        self._drafter, self._runner, self._read = drafter, runner, list[int]()

    def unread(self, text: Sequence[int]) -> int:
        """How many tokens it would have to read. The last one is always among them."""
        if self._read != text[: len(self._read)]:
            del self._read[next((n for n, (a, b) in enumerate(zip(self._read, text)) if a != b), len(text)) :]  # noqa: B905
        del self._read[len(text) - 1 :]
        return len(text) - len(self._read)

    @torch.inference_mode()
    def read(self, text: Sequence[int]) -> torch.Tensor:
        """The logits of the token that follows."""
        new, began = text[len(text) - self.unread(text) :], time.perf_counter()
        logits = self._runner.logits([min(token, self._drafter.vocabulary - 1) for token in new], len(self._read))
        self._read += new
        if len(new) == 1:
            self._drafter.note_seconds(time.perf_counter() - began)
        return logits


class DraftModel:
    def __init__(self, runner: _Stock | _Tuned, vocabulary: int, limit: int) -> None:
        self._runner, self.vocabulary, self.limit = runner, vocabulary, limit
        self.seconds = 0.0  # for one token
        self._spare: list[Draft] = []

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any) -> Self:
        """The model itself is left as it is."""
        if not isinstance(model, PreTrainedModel) or not model.can_generate() or hasattr(model, "remote_blocks"):
            raise InvalidRequestError(f"A draft model must be a local language model, not {type(model).__name__}")
        config, given = model.config.get_text_config(decoder=True), list(model.modules())
        matrices = sum(1 for _ in linear_places(model))
        is_plain = matrices == 7 * config.num_hidden_layers + 1 and not any(
            "lora" in type(each).__module__ for each in given
        )
        runner = (
            _Tuned.of(model) if is_fusable(model.config) and is_plain and model.device.type == "cpu" else _Stock(model)
        )
        drafter = cls(
            runner, config.vocab_size, min(MAX_TOKENS, getattr(config, "max_position_embeddings", MAX_TOKENS))
        )
        draft = drafter.begin()
        try:
            for text in [0], [0, 1], [0, 2], [0, 2, 1]:
                draft.read(text)
        except (RuntimeError, AttributeError, TypeError, ValueError, IndexError) as error:
            raise InvalidRequestError(
                f"{config.model_type} cannot draft, as its cache cannot go back ({error})"
            ) from None
        drafter.end(draft)
        return drafter

    def begin(self) -> Draft:
        """The latest one is used again, since the next text often continues it."""
        try:
            return self._spare.pop()
        except IndexError:
            return Draft(self, self._runner.fresh())

    def end(self, draft: Draft) -> None:
        self._spare[:] = [draft]

    def note_seconds(self, seconds: float) -> None:
        """It drops at once and rises slowly, so that one slow moment does not stop the drafting for good."""
        self.seconds = min(seconds, 0.9 * self.seconds + 0.1 * seconds if self.seconds else seconds)


def load_draft_model(checkpoint: Checkpoint) -> DraftModel:
    config = checkpoint.config()
    return DraftModel.of(
        load_pruned(language_model_class(config), checkpoint, config, torch.float32, lambda block: True)
    )
