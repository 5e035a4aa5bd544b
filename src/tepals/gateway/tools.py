"""The ways in which models write tool calls, and a reader that picks calls out of streamed text."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tepals.client.text.stream import Cutter


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written as `first` CALL (`between` CALL)… `last`, in which each of `marks` may be one special token."""

    signs: tuple[str, ...]  # a chat template that has all of these uses this format
    marks: tuple[str, ...]  # the first one begins the calls
    first: tuple[str, ...]
    between: tuple[str, ...]
    last: tuple[str, ...] = ()
    arguments_key: str | None = "arguments"  # None: a CALL is not one JSON object, but NAME[ARGS]{…}
    bare: bool = False  # an answer that begins with { may be a call, with no mark


FORMATS = {
    "hermes": ToolFormat(
        signs=("<tool_call>", '"arguments"'),
        marks=("<tool_call>", "</tool_call>"),
        first=("<tool_call>", "\n"),
        between=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
        last=("\n", "</tool_call>"),
    ),
    "llama3": ToolFormat(
        signs=("<|start_header_id|>", '"parameters"'),
        marks=("<|python_tag|>",),
        first=(),
        between=("; ",),
        arguments_key="parameters",
        bare=True,
    ),
    "mistral-args": ToolFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        marks=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
        first=("[TOOL_CALLS]",),
        between=("[TOOL_CALLS]",),
        arguments_key=None,
    ),
    "mistral": ToolFormat(
        signs=("[TOOL_CALLS]",), marks=("[TOOL_CALLS]",), first=("[TOOL_CALLS]", "["), between=(", ",), last=("]",)
    ),
}

_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


def format_in(template: str) -> ToolFormat | None:
    plain = template.replace('\\"', '"')
    return next((form for form in FORMATS.values() if all(sign in plain for sign in form.signs)), None)


class CallReader:
    """Passes text on until a call may have begun. If what follows is not calls after all, it is text again."""

    def __init__(self, form: ToolFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._cutter = Cutter(form.marks[:1])
        self._has_spoken = False
        self._space = ""  # held back, since the space before a call is no part of the answer

    def push(self, text: str) -> str:
        if self._form.bare and not self._has_spoken and not self._cutter.held and text.lstrip().startswith("{"):
            self._cutter.found = True
        text = self._space + self._cutter.push(text)
        shown = text.rstrip()
        self._space, self._has_spoken = text[len(shown) :], self._has_spoken or bool(shown)
        return shown

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls."""
        if self._cutter.found:
            calls, rest = self._read(self._cutter.held)
            if calls:
                return (self._space + rest if rest and self._has_spoken else rest), calls
        return self._space + self._cutter.held, []

    def _read(self, text: str) -> tuple[list[Call], str]:
        """The calls that are whole, and the text around them."""
        filler = re.compile("(?:{}|[\\s,;\\[\\]])*".format("|".join(map(re.escape, self._form.marks))))
        calls, rest, position, after_call = list[Call](), "", 0, False
        while position < len(text):
            start = next(filler.finditer(text, position)).end()
            try:
                call, position = self._read_one(text, start)
                calls.append(call)
                after_call = True
            except (ValueError, KeyError, TypeError, RecursionError):
                end = found if (found := text.find(self._form.marks[0], start)) >= 0 else len(text)
                rest += text[start if after_call else position : end]
                position, after_call = end, False
        return calls, rest.rstrip()

    def _read_one(self, text: str, position: int) -> tuple[Call, int]:
        value: Any
        if named := _NAMED.match(text, position):
            arguments, end = json.JSONDecoder().raw_decode(text, named.end())
            name = named[1]
        else:
            value, end = json.JSONDecoder().raw_decode(text, position)
            # Without a mark, only its arguments tell a call from any other JSON with a name in it.
            absent: Any = None if self._form.bare else {}
            name, arguments = value["name"], value.get("arguments", value.get("parameters", absent))
        if isinstance(arguments, str):  # some models quote them, as the API does
            arguments = json.loads(arguments)
        if name not in self._names or not isinstance(arguments, dict):
            raise ValueError("not a call")
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return Call(name, written.encode(errors="backslashreplace").decode()), end
