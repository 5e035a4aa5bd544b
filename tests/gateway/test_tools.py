"""Each format of tool calls: read from a stream, and enforced by its grammar."""

import json
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tepals.client.text.stream import Detokenizer
from tepals.gateway.config import TOOL_FORMATS, GatewayConfig
from tepals.gateway.conversation import Template
from tepals.gateway.errors import ApiError
from tepals.gateway.grammar import ToolOptions, Vocabulary
from tepals.gateway.requests import ChatRequest, Function
from tepals.gateway.tools import FORMATS, ToolCallParser, format_in
from tests.models import SMOL

pytestmark = pytest.mark.slow

CITY = {"properties": {"city": {"$ref": "#/$defs/name"}}, "required": ["city"], "$defs": {"name": {"type": "string"}}}
FUNCTIONS = [Function(name="weather", parameters=CITY), Function(name="now")]
CALLS = [("weather", {"city": "東京}"}), ("now", {})]
FIRST, SECOND = '{"name": "weather", "arguments": {"city": "東京}"}}', '{"name": "now", "arguments": {}}'
WRITTEN = {
    "hermes": f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    "llama3": f"{FIRST}; {SECOND}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{FIRST}, {SECOND}]",
    "mistral-args": '[TOOL_CALLS]weather[ARGS]{"city": "東京}"}[TOOL_CALLS]now[ARGS]{}',
}


def template_of(tokenizer, tool_format):
    return Template(SimpleNamespace(tokenizer=tokenizer, processor=None), GatewayConfig(tool_format=tool_format))


def read(name, pieces):
    parser = ToolCallParser(FORMATS[name], ["weather", "now"])
    shown = "".join(map(parser.push, pieces))
    rest, calls = parser.finish()
    return shown + rest, [(call.name, json.loads(call.arguments)) for call in calls]


@cache
def tokens_and_bytes(special):
    """A tokenizer in which the formats' markers are special tokens, or else plain text."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    if special:
        tokenizer.add_tokens(sorted({mark for form in FORMATS.values() for mark in form.markers}), special_tokens=True)
    model = SimpleNamespace(config=SimpleNamespace(vocab_size=len(tokenizer)))
    return tokenizer, Vocabulary(SimpleNamespace(tokenizer=tokenizer, model=model, end_tokens=[2]))


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_calls_are_read_from_special_tokens_or_characters(name):
    tokenizer, _ = tokens_and_bytes(special=True)
    pieces = map(Detokenizer(tokenizer, keep_special=FORMATS[name].markers).push, tokenizer.encode(WRITTEN[name]))
    assert read(name, pieces) == read(name, WRITTEN[name]) == read(name, [" \n" + WRITTEN[name]]) == ("", CALLS)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", f"Let me see.\n<tool_call>{SECOND}", ("Let me see.", CALLS[1:])),
        ("llama3", '<|python_tag|>{"type": "function", "name": "now", "parameters": "{}"}', ("", CALLS[1:])),
        ("mistral-args", "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", ("", CALLS[1:])),
        ("hermes", f"<tool_call>{SECOND}</tool_call> Done.", ("Done.", CALLS[1:])),
        ("hermes", f"<tool_call>{FIRST}</tool_call>\nAnd:\n<tool_call>{SECOND}</tool_call>", ("And:", CALLS)),
        ("hermes", f"I use <tool_call> so: <tool_call>{SECOND}", ("I use <tool_call> so:", CALLS[1:])),
        *(
            ("hermes", text, (text, []))
            for text in ["a <tool_c", "Hi \n", f"a <tool_call>{FIRST[:-1]}", "<tool_call>7"]
        ),
        *(("llama3", text, (text, [])) for text in ['{"name": "now", "age": 3}', f"Like {SECOND}", '{"a":' * 5000]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_not_a_call_stays_text(name, text, expected):
    assert read(name, text) == expected


@pytest.mark.parametrize("name", TOOL_FORMATS)
@given(st.data())
def test_how_a_stream_is_split_changes_nothing(name, data):
    atoms = [*FORMATS[name].markers, WRITTEN[name], SECOND, " ", "\n", "{", "<", "[", "text"]
    text = "".join(data.draw(st.lists(st.sampled_from(atoms), max_size=6)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    shown, calls = read(name, [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)])
    assert (shown, calls) == read(name, [text]) and (calls or shown == text)


@pytest.mark.parametrize("special", [False, True], ids=["plain markers", "special markers"])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_grammar_allows_valid_calls_and_only_those(name, special):
    tokenizer, vocabulary = tokens_and_bytes(special)

    def allows(text, *, required=True, parallel=True, schema=None):
        tools = ToolOptions(format=FORMATS[name], functions=FUNCTIONS, required=required, parallel=parallel)
        matcher = vocabulary.matcher(schema, tools)
        tokens = tokenizer.encode(text)
        return matcher._matcher.try_consume_tokens(tokens) == len(tokens) and bool(matcher.allowed()[2])

    right, wrong = WRITTEN[name], WRITTEN[name].replace('"東京}"', "7")
    assert allows(right) and allows(right, required=False) and allows("Hello <b>", required=False)
    assert not any([allows(wrong), allows(wrong, required=False), allows("Hello"), allows(right, parallel=False)])
    either = {"required": False, "schema": {"type": "integer"}}
    assert allows("7", **either) and allows(right, **either) and not allows("Hello", **either)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ('<tool_call>\\n{\\"name\\": <function-name>, \\"arguments\\": <args-json-object>}', "hermes"),
        ("<|start_header_id|>ipython {{ '\"parameters\": ' }}", "llama3"),
        ("[AVAILABLE_TOOLS] [TOOL_CALLS] [", "mistral"),
        ("[TOOL_CALLS]{{ name }}[ARGS]", "mistral-args"),
        ("<tool_call>\n<function=", None),
    ],
)
def test_the_format_follows_from_the_template(template, name):
    assert format_in(template) is FORMATS.get(name)


def test_a_template_is_given_tools_and_calls_or_else_they_are_put_in_words():
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": '{"zone": "UTC"}'}}
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "noon"}]}]
    request = ChatRequest.parse({"messages": messages, "tools": [{"type": "function", "function": {"name": "now"}}]})
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    text = tokenizer.decode(template_of(tokenizer, None).prompt(request.messages, request.tools).tokens)
    assert text.startswith("<|im_start|>system\nBe brief.\n\nYou may call") and "<tool_response>\nnoon" in text
    assert '<tool_call>\n{"name": "now", "arguments": {"zone": "UTC"}}' in text

    tokenizer.chat_template = "{{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.zone }}"
    assert (
        tokenizer.decode(template_of(tokenizer, "llama3").prompt(request.messages, request.tools).tokens) == "now UTC"
    )
    with pytest.raises(ApiError, match="--tool_format"):
        template_of(tokenizer, None).tool_format()
