"""The formats in which models write tool calls, and a streaming parser for them."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tepals.client.text.stream import StopMatcher


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """One tool-call syntax: `first` CALL (`between` CALL)… `last`. Each of `markers` may be one special token."""

    template_hints: tuple[str, ...]  # a chat template that has all of these uses this format
    markers: tuple[str, ...]  # the first one begins the calls
    first: tuple[str, ...]
    between: tuple[str, ...]
    last: tuple[str, ...] = ()
    arguments_key: str | None = "arguments"  # None: a CALL is not one JSON object, but NAME[ARGS]{…}
    bare: bool = False  # an answer that begins with { may be a call, with no marker


FORMATS = {
    "hermes": ToolFormat(
        template_hints=("<tool_call>", '"arguments"'),
        markers=("<tool_call>", "</tool_call>"),
        first=("<tool_call>", "\n"),
        between=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
        last=("\n", "</tool_call>"),
    ),
    "llama3": ToolFormat(
        template_hints=("<|start_header_id|>", '"parameters"'),
        markers=("<|python_tag|>",),
        first=(),
        between=("; ",),
        arguments_key="parameters",
        bare=True,
    ),
    "mistral-args": ToolFormat(
        template_hints=("[TOOL_CALLS]", "[ARGS]"),
        markers=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
        first=("[TOOL_CALLS]",),
        between=("[TOOL_CALLS]",),
        arguments_key=None,
    ),
    "mistral": ToolFormat(
        template_hints=("[TOOL_CALLS]",),
        markers=("[TOOL_CALLS]",),
        first=("[TOOL_CALLS]", "["),
        between=(", ",),
        last=("]",),
    ),
}

_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


def format_in(template: str) -> ToolFormat | None:
    """Detects the tool-call format from a chat template's source."""
    plain = template.replace('\\"', '"')
    return next((form for form in FORMATS.values() if all(hint in plain for hint in form.template_hints)), None)


class ToolCallParser:
    """Streams text until a tool call may have begun, and buffers the rest. What does not parse is text again."""

    def __init__(self, form: ToolFormat, names: Collection[str]) -> None:
        self._format = form
        self._names = names
        self._stops = StopMatcher(form.markers[:1])
        self._has_text = False
        self._space = ""  # held back, since the space before a call is no part of the answer

    def push(self, text: str) -> str:
        if self._format.bare and not self._has_text and not self._stops.held and text.lstrip().startswith("{"):
            self._stops.found = True
        text = self._space + self._stops.push(text)
        shown = text.rstrip()
        self._space = text[len(shown) :]
        self._has_text |= bool(shown)
        return shown

    def finish(self) -> tuple[str, list[Call]]:
        """Ends the stream. Returns the text that was held back, and the calls."""
        if self._stops.found:
            calls, rest = self._read(self._stops.held)
            if calls:
                return (self._space + rest if rest and self._has_text else rest), calls
        return self._space + self._stops.held, []

    def _read(self, text: str) -> tuple[list[Call], str]:
        """Parses the complete calls in `text`. Returns them, and the text around them."""
        filler = re.compile("(?:{}|[\\s,;\\[\\]])*".format("|".join(map(re.escape, self._format.markers))))
        calls: list[Call] = []
        rest = ""
        position = 0
        after_call = False
        while position < len(text):
            start = next(filler.finditer(text, position)).end()
            try:
                call, position = self._read_one(text, start)
                calls.append(call)
                after_call = True
            except (ValueError, KeyError, TypeError, RecursionError):
                end = found if (found := text.find(self._format.markers[0], start)) >= 0 else len(text)
                rest += text[start if after_call else position : end]
                position = end
                after_call = False
        return calls, rest.rstrip()

    def _read_one(self, text: str, position: int) -> tuple[Call, int]:
        value: Any
        if named := _NAMED.match(text, position):
            arguments, end = json.JSONDecoder().raw_decode(text, named.end())
            name = named[1]
        else:
            value, end = json.JSONDecoder().raw_decode(text, position)
            # Without a marker, only its arguments tell a call from any other JSON with a name in it.
            absent: Any = None if self._format.bare else {}
            name, arguments = value["name"], value.get("arguments", value.get("parameters", absent))
        if isinstance(arguments, str):  # some models quote them, as the API does
            arguments = json.loads(arguments)
        if name not in self._names or not isinstance(arguments, dict):
            raise ValueError("not a call")
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return Call(name, written.encode(errors="backslashreplace").decode()), end
