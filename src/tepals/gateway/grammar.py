"""Holds an answer to a JSON schema or to tool calls while it is decoded, with llguidance."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import llguidance.hf
import torch

from tepals.client.text.completion import Completer
from tepals.core.errors import CheckpointError
from tepals.gateway.errors import ApiError
from tepals.gateway.requests import Function
from tepals.gateway.tools import ToolFormat

# Left to choose its own spaces, a small model can write nothing else until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": False}


@dataclass(frozen=True, kw_only=True)
class Calling:
    form: ToolFormat
    functions: Sequence[Function]
    required: bool
    several: bool


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, param: str) -> None:
        self._matcher, self._param = matcher, param

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._param)

    def allowed(self) -> torch.Tensor:
        mask = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) > 0
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise ApiError(f"{self._param} cannot be enforced: {cause}", self._param)
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class Vocabulary:
    """A model's tokens, as bytes."""

    def __init__(self, completer: Completer) -> None:
        self._added = completer.tokenizer.get_added_vocab()
        size = max(completer.model.config.vocab_size, len(completer.tokenizer))
        try:
            self._tokens = llguidance.hf.from_tokenizer(completer.tokenizer, size, completer.end_tokens)
        except ValueError as error:
            raise CheckpointError(f"The gateway cannot read this model's tokens as bytes: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def matcher(self, schema: dict[str, Any] | None, calling: Calling | None) -> Matcher:
        """For an answer that fits `schema`, or makes calls, or may do either. It raises if that cannot be enforced."""
        rules, answers = [], []
        if schema is not None:
            rules.append(_json_rule("answer", schema))
            answers.append("answer")
        if calling is not None:
            rules += self._call_rules(calling)
            if schema is None and not calling.required:
                rules += self._prose_rules(calling.form)
                answers.append("prose")
            answers = ["calls"] if calling.required else [*answers, "calls"]
        grammar = llguidance.LLMatcher.grammar_from_lark("\n".join([f"start: {' | '.join(answers)}", *rules]))
        param = "tools" if schema is None else "response_format"
        matcher = Matcher(llguidance.LLMatcher(self._tokens, grammar, log_level=0), param)
        matcher.allowed()
        return matcher

    def _words(self, *texts: str) -> str:
        return " ".join(f"<[{self._added[text]}]>" if self._is_special(text) else json.dumps(text) for text in texts)

    def _is_special(self, text: str) -> bool:
        return text in self._added and self._tokens.is_special_token(self._added[text])

    def _call_rules(self, calling: Calling) -> list[str]:
        form, rules, calls = calling.form, [], []
        for nth, function in enumerate(calling.functions):
            # Each schema stays a document of its own, so that its $refs resolve.
            parameters = function.parameters or {"additionalProperties": False}
            rules.append(_json_rule(f"arguments{nth}", {"type": "object"} | parameters))
            if form.arguments_key is None:
                calls.append(f"{self._words(function.name, '[ARGS]')} arguments{nth}")
            else:
                opening = f'{{"name": "{function.name}", "{form.arguments_key}": '
                calls.append(f'{self._words(opening)} arguments{nth} "}}"')
        more = f"({self._words(*form.between)} call)*" if calling.several else ""
        return [
            f"calls: {self._words(*form.first[:1])} after_mark",
            f"after_mark: {self._words(*form.first[1:])} call {more} {self._words(*form.last)}",
            f"call: {' | '.join(calls)}",
            *rules,
        ]

    def _prose_rules(self, form: ToolFormat) -> list[str]:
        """Free text, which must become valid calls if it comes to the mark that begins them."""
        if form.bare:
            return [r"prose: /\s*[^{\s](?s:.*)/"]
        mark = self._words(form.marks[0])
        if self._is_special(form.marks[0]):
            return [f"prose: TEXT ({mark} after_mark)?", "TEXT: /(?s:.*)/"]
        return ["prose: TEXT | up_to_mark after_mark", f"up_to_mark[lazy]: TEXT {mark}", "TEXT: /(?s:.*)/"]


def _json_rule(name: str, schema: dict[str, Any]) -> str:
    return f"{name}: %json {json.dumps(schema | {'x-guidance': _SPACING})}"
