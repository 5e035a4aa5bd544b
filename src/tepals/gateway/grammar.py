"""Constrained decoding with llguidance: holds the output to a JSON schema, or to valid tool calls."""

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

# With flexible whitespace, a small model can write nothing but whitespace until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": False}


@dataclass(frozen=True, kw_only=True)
class ToolOptions:
    """The functions that a request lets the model call, and how."""

    format: ToolFormat
    functions: Sequence[Function]
    required: bool
    parallel: bool


class Matcher:
    """One choice's state in its grammar. Errors name the request parameter `param`."""

    def __init__(self, matcher: llguidance.LLMatcher, param: str) -> None:
        self._matcher = matcher
        self._param = param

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
    """Adapts a tekken tokenizer to llguidance's `TokenizerWrapper`."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tekken = tokenizer.tokenizer.instruct_tokenizer.tokenizer
        special = special_tokens(tokenizer)
        self.bos_token_id, self.eos_token_id = None, tokenizer.eos_token_id
        self.special_token_ids = list(special)
        self.tokens = [
            special[token].encode() if token in special else self._tekken.id_to_byte_piece(token)
            for token in range(len(tokenizer))
        ] + [b""] * (size - len(tokenizer))

    def __call__(self, text: str | bytes) -> list[int]:
        return list(self._tekken.encode(text if isinstance(text, str) else text.decode(errors="replace"), False, False))


class Vocabulary:
    """A model's tokens as bytes, against which grammars are compiled."""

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

    def matcher(self, schema: dict[str, Any] | None, tools: ToolOptions | None) -> Matcher:
        """Compiles a grammar for output that fits `schema`, or calls `tools`, or either. Raises if it cannot."""
        rules, alternatives = [], []
        if schema is not None:
            _check_schema(schema, "response_format")
            rules.append(_json_rule("answer", schema))
            alternatives.append("answer")
        if tools is not None:
            rules += self._call_rules(tools)
            if schema is None and not tools.required:
                rules += self._text_rules(tools.format)
                alternatives.append("prose")
            alternatives = ["calls"] if tools.required else [*alternatives, "calls"]
        lark = "\n".join([f"start: {' | '.join(alternatives)}", *rules])
        return self._compiled(lark, "tools" if schema is None else "response_format")

    def _literals(self, *texts: str) -> str:
        """Writes texts as Lark terminals. A special token is matched by its id."""
        return " ".join(f"<[{self._added[text]}]>" if self._is_special(text) else json.dumps(text) for text in texts)

    def _is_special(self, text: str) -> bool:
        return text in self._added and self._tokens.is_special_token(self._added[text])

    def _call_rules(self, tools: ToolOptions) -> list[str]:
        form = tools.format
        rules, calls = [], []
        for nth, function in enumerate(tools.functions):
            # Each schema stays a document of its own, so that its $refs resolve.
            rules.append(_json_rule(f"arguments{nth}", self._parameters(function)))
            if form.arguments_key is None:
                calls.append(f"{self._literals(function.name, '[ARGS]')} arguments{nth}")
            else:
                opening = f'{{"name": "{function.name}", "{form.arguments_key}": '
                calls.append(f'{self._literals(opening)} arguments{nth} "}}"')
        more = f"({self._literals(*form.between)} call)*" if tools.parallel else ""
        return [
            f"calls: {self._literals(*form.first[:1])} after_mark",
            f"after_mark: {self._literals(*form.first[1:])} call {more} {self._literals(*form.last)}",
            f"call: {' | '.join(calls)}",
            *rules,
        ]

    def _parameters(self, function: Function) -> dict[str, Any]:
        """A function's argument schema. If that cannot be enforced and is not strict, any object will do."""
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

    def _text_rules(self, form: ToolFormat) -> list[str]:
        """Rules for free text, which must go on as valid calls once it reaches the marker that opens them."""
        if form.bare:
            return [r"prose: /\s*[^{\s](?s:.*)/"]
        mark = self._literals(form.markers[0])
        if self._is_special(form.markers[0]):
            return [f"prose: TEXT ({mark} after_mark)?", "TEXT: /(?s:.*)/"]
        return ["prose: TEXT | up_to_mark after_mark", f"up_to_mark[lazy]: TEXT {mark}", "TEXT: /(?s:.*)/"]


def _json_rule(name: str, schema: dict[str, Any]) -> str:
    return f"{name}: %json {json.dumps(schema | {'x-guidance': _SPACING})}"


def _check_schema(schema: dict[str, Any], param: str) -> None:
    """Refuses a schema that would overflow llguidance's stack, or has integers that it would round."""
    depth = 0
    targets: dict[str, int] = {}  # the deepest level at which each $ref occurs
    parts = [(schema, 1)]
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
