"""Puts OpenAI's messages and tools in the form that a model's chat template takes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tepals.client.text.prompts import chat_prompt
from tepals.gateway.errors import ApiError
from tepals.gateway.requests import Message, Tool
from tepals.gateway.tools import FORMATS, ToolFormat, format_in

_HOW_TO_CALL = """You may call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": FUNCTION_NAME, "arguments": JSON_OBJECT}}
</tool_call>"""


class Template:
    def __init__(self, tokenizer: Any, tool_format: str | None) -> None:
        self._tokenizer = tokenizer
        # A tokenizer may have a second template, which it uses when there are tools.
        source = tokenizer.get_chat_template(tools=[{}]) if tokenizer.chat_template else ""
        self._knows_tools = "tools" in source
        self._form = (
            (FORMATS[tool_format] if tool_format else format_in(source)) if self._knows_tools else FORMATS["hermes"]
        )

    def tool_format(self) -> ToolFormat:
        if self._form is None:
            raise ApiError(
                "This model's way of calling tools is not recognised. The gateway needs --tool_format", "tools"
            )
        return self._form

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or start the gateway with --chat_template",
                "messages",
            )
        turns = [_turn(message) for message in messages]
        described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
        if self._knows_tools:
            return chat_prompt(self._tokenizer, turns, described or None)
        return chat_prompt(self._tokenizer, _in_plain_words(turns, described))


def _turn(message: Message) -> dict[str, Any]:
    turn = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    turn["role"] = "system" if message.role == "developer" else message.role
    turn["content"] = "\n".join(part.text for part in message.content)
    for call in message.tool_calls:
        arguments: Any = call.function.arguments or "{}"
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)  # templates expect an object, and would quote a text again
        function = {"name": call.function.name, "arguments": arguments}
        turn.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return turn


def _in_plain_words(turns: list[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that would drop tools, calls and results without a word. They go in Hermes' format."""
    plain = []
    for turn in turns:
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in turn.get("tool_calls", ())]
        if turn["role"] == "tool":
            plain.append({"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"})
        else:
            plain.append(turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))})
    if tools:
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        guide = _HOW_TO_CALL.format("\n".join(map(_json, tools)))
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, guide])})
    return plain


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
