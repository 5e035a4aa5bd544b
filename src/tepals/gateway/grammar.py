"""Holds an answer to a JSON schema or to tool calls while it is decoded, with llguidance."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import llguidance.hf
import torch

from tepals.client.text.completion import Completer
from tepals.client.text.prompts import is_tekken, special_tokens
from tepals.core.errors import CheckpointError
from tepals.gateway.config import MAX_SCHEMA_DEPTH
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
            cause = re.split(r"\n\s*\d+ \||\n<state>|\. Enable", self._matcher.get_error())[0][:300]
            raise ApiError(f"{self._param} cannot be enforced: {cause}", self._param)
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class _Tekken:
    """A tekken tokenizer, in the form that llguidance takes."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tekken, special = tokenizer.tokenizer.instruct_tokenizer.tokenizer, special_tokens(tokenizer)
        self.bos_token_id, self.eos_token_id, self.special_token_ids = None, tokenizer.eos_token_id, list(special)
        self.tokens = [
            special[token].encode() if token in special else self._tekken.id_to_byte_piece(token)
            for token in range(len(tokenizer))
        ] + [b""] * (size - len(tokenizer))

    def __call__(self, text: str | bytes) -> list[int]:
        return list(self._tekken.encode(text if isinstance(text, str) else text.decode(errors="replace"), False, False))


class Vocabulary:
    """A model's tokens, as bytes."""

    def __init__(self, completer: Completer) -> None:
        tokenizer, ends = completer.tokenizer, completer.end_tokens
        size = max(completer.model.config.vocab_size, len(tokenizer))
        try:
            if is_tekken(tokenizer):
                self._added = {text: token for token, text in special_tokens(tokenizer).items()}
                self._tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tekken(tokenizer, size)), size, ends)
            else:
                self._added = tokenizer.get_added_vocab()
                self._tokens = llguidance.hf.from_tokenizer(tokenizer, size, ends)
        except ValueError as error:
            raise CheckpointError(f"The gateway cannot read this model's tokens as bytes: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def matcher(self, schema: dict[str, Any] | None, calling: Calling | None) -> Matcher:
        """For an answer that fits `schema`, or makes calls, or may do either. It raises if that cannot be enforced."""
        rules, answers = [], []
        if schema is not None:
            _check_schema(schema, "response_format")
            rules.append(_json_rule("answer", schema))
            answers.append("answer")
        if calling is not None:
            rules += self._call_rules(calling)
            if schema is None and not calling.required:
                rules += self._prose_rules(calling.form)
                answers.append("prose")
            answers = ["calls"] if calling.required else [*answers, "calls"]
        lark = "\n".join([f"start: {' | '.join(answers)}", *rules])
        return self._compiled(lark, "tools" if schema is None else "response_format")

    def _words(self, *texts: str) -> str:
        return " ".join(f"<[{self._added[text]}]>" if self._is_special(text) else json.dumps(text) for text in texts)

    def _is_special(self, text: str) -> bool:
        return text in self._added and self._tokens.is_special_token(self._added[text])

    def _call_rules(self, calling: Calling) -> list[str]:
        form, rules, calls = calling.form, [], []
        for nth, function in enumerate(calling.functions):
            # Each schema stays a document of its own, so that its $refs resolve.
            rules.append(_json_rule(f"arguments{nth}", self._parameters(function)))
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

    def _parameters(self, function: Function) -> dict[str, Any]:
        """A function that is not strict is held to its schema only if that can be enforced."""
        schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
        try:
            _check_schema(schema, "tools")
            self._compiled(f"start: call\n{_json_rule('call', schema)}", "tools")
        except ApiError:
            if function.strict:
                raise
            return {"type": "object"}
        return schema

    def _compiled(self, lark: str, param: str) -> Matcher:
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        matcher = Matcher(llguidance.LLMatcher(self._tokens, grammar, log_level=0), param)
        matcher.allowed()
        return matcher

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


def _check_schema(schema: dict[str, Any], param: str) -> None:
    """Refuses what would crash llguidance, or what it would get wrong."""
    depth, targets, parts = 0, dict[str, int](), [(schema, 1)]
    while parts:
        part, level = parts.pop()
        depth = max(depth, level)
        if isinstance(part, dict | list):
            parts += [(child, level + 1) for child in (part.values() if isinstance(part, dict) else part)]
        if isinstance(part, dict) and isinstance(target := part.get("$ref"), str):
            targets[target] = max(targets.get(target, 0), level)
        if isinstance(part, dict) and any(_is_huge(each) for each in [part.get("const"), *_listed(part.get("enum"))]):
            raise ApiError(f"{param} cannot be enforced: it names an integer beyond 2^53", param)
    # No chain of references can be deeper than one that visits every target.
    if depth + sum(targets.values()) > MAX_SCHEMA_DEPTH:
        raise ApiError(f"{param} cannot be enforced: it has too many references", param)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _is_huge(value: Any) -> bool:
    return isinstance(value, int) and abs(value) > 2**53
