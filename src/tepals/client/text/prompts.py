"""Turns text and conversations into tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from tepals.core.errors import CheckpointError, InvalidRequestError
from tepals.core.text import one_line
from tepals.model.checkpoint import Checkpoint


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


def text_prompt(tokenizer: Any, text: str) -> list[int]:
    """With whatever the tokenizer adds, such as a BOS. An empty text is the start of a document."""
    if tokens := list(tokenizer(text, verbose=False).input_ids):
        return tokens
    if (start := tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id) is None:
        raise InvalidRequestError("The prompt is empty, and this model has no token that starts a text")
    return [start]


def chat_prompt(
    tokenizer: Any, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None = None
) -> list[int]:
    try:
        text = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
    except (TemplateError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"The model's chat template refuses these messages: {one_line(str(error))}") from None
    # The template writes the special tokens itself, so the tokenizer must add none.
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
