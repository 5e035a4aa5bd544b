"""A multi-turn chat: prompts with the model's template, reuses the servers' caches, streams whole characters."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer

from tepals.core.errors import CheckpointError, InvalidRequestError
from tepals.core.routing import RemoteSpan
from tepals.core.text import one_line
from tepals.model.checkpoint import Checkpoint

_CONTEXT_TOKENS = 4  # decoded again before each new token, since a token's text can depend on those before it


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.folder if checkpoint.is_folder else checkpoint.source,
            revision=checkpoint.revision or "main",
            token=checkpoint.token,
            cache_dir=checkpoint.cache_dir,
            trust_remote_code=False,
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise CheckpointError(f"{checkpoint.source} has no usable tokenizer: {one_line(str(error), 200)}") from None
    # With no files to read, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise CheckpointError(f"{checkpoint.source} has no tokenizer files. Servers need none, but a chat does")
    return tokenizer


class Detokenizer:
    """Turns tokens into text as they come. It holds back a character until all its bytes have arrived."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._shown: list[int] = []
        self._held: list[int] = []

    def push(self, token: int) -> str:
        # A padded head has ids that the tokenizer lacks.
        if 0 <= token < len(self._tokenizer) and token not in self._tokenizer.all_special_ids:
            self._held.append(token)
        return "" if not self._held or self._decode(self._shown + self._held).endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        text = self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]
        # The context begins where some earlier text did, and so never inside a character.
        keep = self._shown if len(self._shown) < _CONTEXT_TOKENS else []
        self._shown, self._held = keep + self._held, []
        return text

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # after the first
    route: list[RemoteSpan]
    cut_short: bool


class _Streamer:
    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        self._detokenizer, self._on_text = Detokenizer(tokenizer), on_text
        self._seen_prompt = False
        self.text = ""
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        if self._seen_prompt:
            for token in ids.flatten().tolist():
                self.times.append(time.perf_counter())
                self._show(self._detokenizer.push(token))
        self._seen_prompt = True

    def end(self) -> None:
        self._show(self._detokenizer.flush())

    def _show(self, text: str) -> None:
        if text:
            self.text += text
            self._on_text(text)


class Chat:
    """With a model that has no chat template, each line is simply continued."""

    def __init__(self, model: Any, tokenizer: Any, system: str | None = None) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._opening = [{"role": "system", "content": system}] if system else []
        self._session = model.inference_session()
        self.turns: list[dict[str, str]] = []

    def reply(self, text: str, on_text: Callable[[str], None], max_new_tokens: int, **sampling: Any) -> Reply:
        """If it raises, the conversation is as it was."""
        began, turns = time.perf_counter(), [*self.turns, {"role": "user", "content": text}]
        prompt = self._prompt(turns)
        limit = self._model.config.max_position_embeddings
        if len(prompt) >= limit:
            raise InvalidRequestError(f"The conversation has {len(prompt)} tokens, and the model's limit is {limit}")
        room = min(max_new_tokens, limit - len(prompt))

        # A template may render earlier turns differently later on, so only what still matches is kept.
        known = [] if self._session.output_ids is None else self._session.output_ids[0].tolist()
        shared = next((n for n, (old, new) in enumerate(zip(known, prompt, strict=False)) if old != new), len(prompt))
        self._session.rewind(min(shared, self._session.position))
        self._session.output_ids = torch.tensor([prompt])

        streamer = _Streamer(self._tokenizer, on_text)
        stops = self._stop_tokens()
        options = {"max_new_tokens": room, "max_length": None, "eos_token_id": stops or None} | sampling
        new = self._model.generate(session=self._session, streamer=streamer, pad_token_id=0, **options)[0]
        self.turns = [*turns, {"role": "assistant", "content": streamer.text}]
        times = streamer.times
        rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
        return Reply(streamer.text, len(times), times[0] - began, rate, self._session.route, int(new[-1]) not in stops)

    def close(self) -> None:
        self._session.close()

    def _prompt(self, turns: list[dict[str, str]]) -> list[int]:
        if not self._tokenizer.chat_template:
            return list(self._tokenizer("\n".join(turn["content"] for turn in [*self._opening, turns[-1]])).input_ids)
        # The template writes the special tokens itself, so the tokenizer must add none.
        try:
            text = self._tokenizer.apply_chat_template(
                [*self._opening, *turns], add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise InvalidRequestError(
                f"The model's chat template refuses this conversation: {one_line(str(error))}"
            ) from None
        return list(self._tokenizer(text, add_special_tokens=False).input_ids)

    def _stop_tokens(self) -> list[int]:
        own = self._model.generation_config.eos_token_id
        return sorted({*(own if isinstance(own, list) else [own]), self._tokenizer.eos_token_id} - {None})
