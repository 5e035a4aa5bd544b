"""Formats responses as OpenAI does. A whole response is built from the same deltas as a streamed one."""

import secrets
import string
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from fastapi.concurrency import run_in_threadpool

from tepals.client.text.completion import Score
from tepals.gateway.grammar import Vocabulary
from tepals.gateway.requests import GenerationRequest
from tepals.gateway.runner import Delta
from tepals.gateway.tasks import GenerationTask
from tepals.gateway.tools import Call

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # JSON has no infinity


class ResponseBuilder(ABC):
    """Turns one request's deltas into a whole response or a stream of chunks. Each route has a subclass."""

    id_prefix: ClassVar[str]
    object_names: ClassVar[tuple[str, str]]  # the `object` field of a whole response, and of a chunk

    def __init__(
        self,
        request: GenerationRequest,
        tasks: Sequence[GenerationTask],
        model: str,
        vocabulary: Vocabulary,
        end_tokens: Sequence[int],
    ) -> None:
        self._request = request
        self._tasks = tasks
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._envelope = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._new_tokens = 0

    async def whole(self, deltas: AsyncIterator[Delta]) -> Json:
        parts: list[list[Delta]] = [[] for _ in self._tasks]
        async for delta in deltas:
            parts[delta.index].append(delta)
            self._new_tokens += delta.tokens
        choices = [await self._choice(each, is_first=True) for each in parts]
        return self._envelope | {"object": self.object_names[0], "choices": choices, "usage": self._usage()}

    async def chunks(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[Json]:
        options = self._request.stream_options
        routes: dict[int, object] = {}  # each choice's latest
        envelope = (
            self._envelope | {"object": self.object_names[1]} | ({"usage": None} if options.include_usage else {})
        )
        async for delta in deltas:
            self._new_tokens += delta.tokens
            chunk = envelope | {"choices": [await self._choice([delta], is_first=delta.index not in routes)]}
            if options.include_route and delta.route != routes.get(delta.index):
                chunk["route"] = [asdict(span) for span in delta.route]
            routes[delta.index] = delta.route
            yield chunk
        if options.include_usage:
            yield envelope | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        prompt = sum(len(task.prompt) for task in self._tasks) // self._request.n
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt + self._new_tokens,
        }

    async def _choice(self, deltas: Sequence[Delta], is_first: bool) -> Json:
        last = deltas[-1]
        task = self._tasks[last.index]
        if task.top_logprobs is None:
            logprobs = None
        elif sum(len(delta.scores) for delta in deltas) > 1:  # a whole text's would hold up the event loop
            logprobs = await run_in_threadpool(self._logprobs, deltas, task)
        else:
            logprobs = self._logprobs(deltas, task)
        content = self._content("".join(delta.text for delta in deltas), last.calls, task, is_first)
        return {"index": last.index, **content, "logprobs": logprobs, "finish_reason": last.finish}

    def _token(self, token: int) -> str:
        """A token's text. One that is not whole UTF-8 is written as `bytes:` and hex escapes, as OpenAI does."""
        data = self._vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _content(self, text: str, calls: Sequence[Call], task: GenerationTask, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta], task: GenerationTask) -> Json: ...


class ChatResponseBuilder(ResponseBuilder):
    id_prefix = "chatcmpl"
    object_names = ("chat.completion", "chat.completion.chunk")

    def _content(self, text: str, calls: Sequence[Call], task: GenerationTask, is_first: bool) -> Json:
        written = [{"id": _call_id(), "type": "function", "function": asdict(call)} for call in calls]
        if not self._request.stream:
            message = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
            return {"message": message | ({"tool_calls": written} if calls else {})}
        delta: Json = {"role": "assistant", "content": text} if is_first else {"content": text} if text else {}
        return {
            "delta": delta | ({"tool_calls": [{"index": n, **each} for n, each in enumerate(written)]} if calls else {})
        }

    def _logprobs(self, deltas: Sequence[Delta], task: GenerationTask) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = list(self._vocabulary.bytes_of(token))
            return {"token": self._token(token), "logprob": max(logprob, _MIN_LOGPROB), "bytes": data}

        content = [
            entry(score.token, score.logprob or 0.0) | {"top_logprobs": [entry(*candidate) for candidate in score.top]}
            for delta in deltas
            for score in delta.scores
            if score.token not in self._end_tokens
        ]
        return {"content": content, "refusal": None}


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl"
    object_names = ("text_completion", "text_completion")

    def _content(self, text: str, calls: Sequence[Call], task: GenerationTask, is_first: bool) -> Json:
        return {"text": task.prompt_text + text if is_first and getattr(self._request, "echo", False) else text}

    def _logprobs(self, deltas: Sequence[Delta], task: GenerationTask) -> Json:
        """Lists every token, even an EOS: evaluation harnesses ask for one new token, and drop the last entry."""
        scores = [score for delta in deltas for score in delta.scores]
        return {
            "tokens": [self._token(score.token) for score in scores],
            "token_logprobs": [score.logprob and max(score.logprob, _MIN_LOGPROB) for score in scores],
            "top_logprobs": list(map(self._top, scores)),
            "text_offset": [s.offset + d.tokens * len(task.prompt_text) for d in deltas for s in d.scores],
        }

    def _top(self, score: Score) -> dict[str, float] | None:
        if score.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in [*score.top, (score.token, score.logprob)]:
            top.setdefault(self._token(token), max(logprob, _MIN_LOGPROB))
        return top


def _call_id() -> str:
    """A random tool-call id of nine letters and digits, the only kind that Mistral's templates take."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
