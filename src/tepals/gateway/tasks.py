"""Checks a request against the model, and makes a generation task for each choice."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from tepals.client.text.completion import Completer, Task
from tepals.client.text.prompts import is_tekken, text_prompt
from tepals.client.text.sampling import Sampling
from tepals.client.text.stream import Detokenizer
from tepals.gateway.config import MAX_CHOICES, GatewayConfig
from tepals.gateway.conversation import Template
from tepals.gateway.errors import ApiError
from tepals.gateway.grammar import ToolOptions, Vocabulary
from tepals.gateway.requests import ChatRequest, CompletionRequest, GenerationRequest
from tepals.gateway.tools import ToolCallParser

_SEED_STRIDE = 0x9E3779B97F4A7C15  # between a request's choices, so that seeds 1 and 2 have no choice in common


@dataclass(frozen=True, kw_only=True)
class GenerationTask(Task):
    """One choice to generate, with what is needed to format its output."""

    prompt_text: str = ""  # for completions, whose offsets count from the prompt's start
    new_parser: Callable[[], ToolCallParser] | None = None
    single_call: bool = False


class TaskBuilder:
    """Tokenizes requests, and resolves their sampling settings, limits and grammars. It runs off the event loop."""

    def __init__(self, completer: Completer, config: GatewayConfig) -> None:
        self._completer = completer
        self._template = Template(completer, config)
        self.vocabulary = Vocabulary(completer)
        recommended = Sampling.of(completer.model.generation_config)
        self._default_sampling = replace(recommended, temperature=recommended.temperature or 1.0)

    def complete(self, request: CompletionRequest) -> list[GenerationTask]:
        tokenizer = self._completer.tokenizer
        prompts = request.prompts()
        tasks = []
        if request.best_of not in (None, request.n):
            raise ApiError("This gateway cannot honour a best_of that differs from n", "best_of")
        if len(prompts) * request.n > MAX_CHOICES:
            raise ApiError(f"{len(prompts)} prompts with n={request.n} are more than {MAX_CHOICES} choices", "prompt")
        for prompt in prompts:
            tokens = text_prompt(tokenizer, prompt) if isinstance(prompt, str) else self._valid_tokens(prompt, "prompt")
            max_tokens = self._max_tokens(tokens, request.max_tokens, "prompt")
            text, offsets = self._text_and_offsets(prompt, tokens)
            task = GenerationTask(
                prompt=tokens,
                max_tokens=max_tokens,
                sampling=self._sampling(request),
                continuing=True,
                stop=request.stop,
                top_logprobs=request.logprobs,
                prompt_offsets=offsets if request.echo and request.logprobs is not None else None,
                prompt_text=text,
            )
            tasks += [_for_choice(task, nth) for nth in range(request.n)]
        return tasks

    def chat(self, request: ChatRequest) -> list[GenerationTask]:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if request.max_tokens and request.max_completion_tokens not in (None, request.max_tokens):
            raise ApiError("max_tokens and max_completion_tokens differ. Give only one", "max_tokens")
        schema = _schema(request)
        tools = self._tool_options(request)
        names = [tool.function.name for tool in request.tools]
        tokens, media = self._template.prompt(request.messages, request.tools if tools else [])
        task = GenerationTask(
            prompt=tokens,
            media=media,
            max_tokens=self._max_tokens(tokens, request.max_completion_tokens or request.max_tokens, "messages"),
            sampling=self._sampling(request),
            stop=() if tools and tools.required else request.stop,  # a forced call has no text to stop
            keep_special=tools.format.markers if tools else (),
            top_logprobs=(request.top_logprobs or 0) if request.logprobs else None,
            new_parser=partial(ToolCallParser, tools.format, names) if tools else None,
            single_call=not request.parallel_tool_calls,
        )
        strict = tools and (tools.required or any(function.strict for function in tools.functions))
        matcher = self.vocabulary.matcher(schema, tools) if strict or schema is not None else None
        return [
            replace(_for_choice(task, nth), constraint=matcher.copy() if matcher else None) for nth in range(request.n)
        ]

    def _text_and_offsets(self, prompt: str | list[int], tokens: list[int]) -> tuple[str, list[int]]:
        """A prompt's text, and where in it each token starts."""
        tokenizer = self._completer.tokenizer
        if isinstance(prompt, str) and prompt and not is_tekken(tokenizer) and tokenizer.is_fast:
            spans = tokenizer(prompt, return_offsets_mapping=True, verbose=False).offset_mapping
            return prompt, list(itertools.accumulate((start for start, _ in spans), max))
        detokenizer = Detokenizer(tokenizer, keep_special=() if isinstance(prompt, str) else None)
        pieces = [*map(detokenizer.push, tokens), detokenizer.flush()]
        return prompt if isinstance(prompt, str) else "".join(pieces), [0, *itertools.accumulate(map(len, pieces))]

    def _tool_options(self, request: ChatRequest) -> ToolOptions | None:
        """Resolves `tools` and `tool_choice`. None means that the model may call nothing."""
        choice, functions = request.tool_choice, [tool.function for tool in request.tools]
        if choice.type == "none" or (choice.type == "auto" and not functions):
            return None
        if choice.type == "function":
            functions = [each for each in functions if choice.function and each.name == choice.function.name]
        if not functions:
            raise ApiError("tool_choice asks for a function that is not in tools", "tool_choice")
        if any((each.parameters or {}).get("type", "object") != "object" for each in functions):
            raise ApiError("A function's parameters must be a schema of the type object", "tools")
        parallel = request.parallel_tool_calls and choice.type != "function"
        form = self._template.tool_format()
        return ToolOptions(format=form, functions=functions, required=choice.type != "auto", parallel=parallel)

    def _sampling(self, request: GenerationRequest) -> Sampling:
        self._valid_tokens(list(request.logit_bias or ()), "logit_bias")
        given = {each.name: value for each in fields(Sampling) if (value := getattr(request, each.name)) is not None}
        return replace(self._default_sampling, **given)

    def _valid_tokens(self, tokens: list[int], param: str) -> list[int]:
        size = self._completer.model.config.vocab_size
        if (wrong := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise ApiError(f"{param} has the token {wrong}, but this model's run from 0 to {size - 1}", param)
        return tokens

    def _max_tokens(self, prompt: list[int], wanted: int | None, param: str) -> int:
        """How many tokens to generate: `wanted`, or the rest of the context. Raises if they do not fit."""
        limit = self._completer.limit
        if len(prompt) + (1 if wanted is None else wanted) > limit:
            raise ApiError(
                f"This model's maximum context length is {limit} tokens, but the prompt has {len(prompt)}, "
                f"and the answer is to have {wanted or 'some'}. Shorten one of them",
                param,
                code="context_length_exceeded",
            )
        return limit - len(prompt) if wanted is None else wanted


def _for_choice(task: GenerationTask, nth: int) -> GenerationTask:
    """Gives the `nth` choice of a seeded request a seed of its own."""
    seed = task.sampling.seed
    return task if seed is None else replace(task, sampling=replace(task.sampling, seed=seed + nth * _SEED_STRIDE))


def _schema(request: ChatRequest) -> dict[str, Any] | None:
    wanted = request.response_format
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError(
            "response_format needs both the type json_schema and a json_schema, or neither", "response_format"
        )
    if wanted.json_schema is not None:
        return wanted.json_schema.definition
    return {"type": "object"} if wanted.type == "json_object" else None
