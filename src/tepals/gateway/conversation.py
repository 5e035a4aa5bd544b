"""Converts OpenAI's messages and tools to the form that a model's chat template takes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from jinja2 import TemplateError, TemplateSyntaxError

from tepals.client.text.completion import Completer
from tepals.client.text.prompts import Prompt, can_chat, chat_prompt, is_tekken, special_tokens
from tepals.core.errors import CheckpointError, InvalidRequestError
from tepals.gateway.config import MAX_IMAGES, GatewayConfig
from tepals.gateway.errors import ApiError
from tepals.gateway.images import read_image
from tepals.gateway.requests import Message, Part, Tool
from tepals.gateway.tools import FORMATS, ToolFormat, format_in

_TOOLS_PROMPT = """You may call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": FUNCTION_NAME, "arguments": JSON_OBJECT}}
</tool_call>"""


class Template:
    """A model's chat template, and the tool-call format that goes with it."""

    def __init__(self, completer: Completer, config: GatewayConfig) -> None:
        self._completer = completer
        self._image_hosts = config.image_hosts
        tokenizer = completer.tokenizer
        if is_tekken(tokenizer):
            source = " ".join(["tools", *special_tokens(tokenizer).values()])  # its special tokens show its format
        else:
            # A tokenizer may have a second template, which it uses when there are tools.
            source = tokenizer.get_chat_template(tools=[{}]) if tokenizer.chat_template else ""
            _check_syntax(tokenizer)
        self._supports_tools = "tools" in source
        chosen = FORMATS.get(config.tool_format or "")
        self._format = (chosen or format_in(source)) if self._supports_tools else FORMATS["hermes"]
        if chosen and self._format is not chosen:
            raise InvalidRequestError(f"--tool_format {config.tool_format} needs a chat template that takes tools")

    def tool_format(self) -> ToolFormat:
        if self._format is None:
            raise ApiError(
                "This model's way of calling tools is not recognised. The gateway needs --tool_format", "tools"
            )
        return self._format

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Prompt:
        tokenizer, processor = self._completer.tokenizer, self._completer.processor
        images: list[Any] = []
        if not can_chat(tokenizer):
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or start the gateway with --chat_template",
                "messages",
            )
        turns = [self._turn(message, images) for message in messages]
        described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
        if self._supports_tools:
            return chat_prompt(tokenizer, turns, described or None, processor)
        return chat_prompt(tokenizer, _inline_tools(turns, described), None, processor)

    def _turn(self, message: Message, images: list[Any]) -> dict[str, Any]:
        turn = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        turn["role"] = "system" if message.role == "developer" else message.role
        if any(part.image_url for part in message.content):
            turn["content"] = [self._part(part, message.role, images) for part in message.content]
        else:
            turn["content"] = "\n".join(part.text for part in message.content)
        for call in message.tool_calls:
            arguments: Any = call.function.arguments or "{}"
            with suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(arguments)  # templates expect an object, and would quote a string again
            function = {"name": call.function.name, "arguments": arguments}
            turn.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return turn

    def _part(self, part: Part, role: str, images: list[Any]) -> dict[str, Any]:
        if part.image_url is None:
            return {"type": "text", "text": part.text} | (
                {} if is_tekken(self._completer.tokenizer) else {"content": part.text}
            )
        if not self._completer.sees_images:
            raise ApiError("This model takes no images", "messages")
        if role != "user" or len(images) >= MAX_IMAGES:
            raise ApiError(f"Only the user's messages may have images, and at most {MAX_IMAGES} in all", "messages")
        images.append(
            read_image(part.image_url.url, self._image_hosts, sum(each.width * each.height for each in images))
        )
        return {"type": "image", "image": images[-1]}


def _check_syntax(tokenizer: Any) -> None:
    """Raises for a Jinja syntax error. Other errors are ignored: a template may refuse this message and take others."""
    with suppress(TemplateError, TypeError, ValueError):
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        except TemplateSyntaxError as error:
            raise CheckpointError(f"The chat template is not valid, at line {error.lineno}: {error}") from None


def _inline_tools(turns: list[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Writes tools, calls and results as text in Hermes' format, for a template that would silently drop them."""
    plain = []
    for turn in turns:
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in turn.get("tool_calls", ())]
        if turn["role"] == "tool":
            plain.append({"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"})
        else:
            plain.append(turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))} if calls else turn)
    if tools:
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        guide = _TOOLS_PROMPT.format("\n".join(map(_json, tools)))
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, guide])})
    return plain


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
