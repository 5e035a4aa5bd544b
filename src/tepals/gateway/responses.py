"""Writes answers in OpenAI's shapes. A whole answer is made from the same deltas as a streamed one."""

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
from tepals.gateway.requests import Generation
from tepals.gateway.runner import Delta
from tepals.gateway.tasks import Order
from tepals.gateway.tools import Call

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Answer(ABC):
    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # of the whole, and of a chunk

    def __init__(
        self, request: Generation, orders: Sequence[Order], model: str, vocabulary: Vocabulary, ends: Sequence[int]
    ) -> None:
        self._request, self._orders, self._vocabulary, self._ends = request, orders, vocabulary, ends
        self._heading = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._new_tokens = 0

    async def whole(self, deltas: AsyncIterator[Delta]) -> Json:
        parts: list[list[Delta]] = [[] for _ in self._orders]
        async for delta in deltas:
            parts[delta.index].append(delta)
            self._new_tokens += delta.tokens
        choices = [await self._choice(each, is_first=True) for each in parts]
        return self._heading | {"object": self.kinds[0], "choices": choices, "usage": self._usage()}

    async def chunks(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[Json]:
        options, routes = self._request.stream_options, dict[int, object]()
        heading = self._heading | {"object": self.kinds[1]} | ({"usage": None} if options.include_usage else {})
        async for delta in deltas:
            self._new_tokens += delta.tokens
            chunk = heading | {"choices": [await self._choice([delta], is_first=delta.index not in routes)]}
            if options.include_route and delta.route != routes.get(delta.index):
                chunk["route"] = [asdict(span) for span in delta.route]
            routes[delta.index] = delta.route
            yield chunk
        if options.include_usage:
            yield heading | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        prompt = sum(len(order.task.prompt) for order in self._orders) // self._request.n
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt + self._new_tokens,
        }

    async def _choice(self, deltas: Sequence[Delta], is_first: bool) -> Json:
        last, order = deltas[-1], self._orders[deltas[0].index]
        if order.task.top_logprobs is None:
            logprobs = None
        elif sum(len(delta.scores) for delta in deltas) > 1:  # a whole text's would hold up the event loop
            logprobs = await run_in_threadpool(self._logprobs, deltas, order)
        else:
            logprobs = self._logprobs(deltas, order)
        content = self._content("".join(delta.text for delta in deltas), last.calls, order, is_first)
        return {"index": last.index, **content, "logprobs": logprobs, "finish_reason": last.finish}

    def _token(self, token: int) -> str:
        """A part of a character is spelled as OpenAI spells it."""
        data = self._vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _content(self, text: str, calls: Sequence[Call], order: Order, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta], order: Order) -> Json: ...


class ChatAnswer(Answer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _content(self, text: str, calls: Sequence[Call], order: Order, is_first: bool) -> Json:
        written = [{"id": _call_id(), "type": "function", "function": asdict(call)} for call in calls]
        if not self._request.stream:
            message = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
            return {"message": message | ({"tool_calls": written} if calls else {})}
        delta: Json = {"role": "assistant", "content": text} if is_first else {"content": text} if text else {}
        return {
            "delta": delta | ({"tool_calls": [{"index": n, **each} for n, each in enumerate(written)]} if calls else {})
        }

    def _logprobs(self, deltas: Sequence[Delta], order: Order) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = list(self._vocabulary.bytes_of(token))
            return {"token": self._token(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}

        content = [
            entry(score.token, score.logprob or 0.0) | {"top_logprobs": [entry(*rival) for rival in score.rivals]}
            for delta in deltas
            for score in delta.scores
            if score.token not in self._ends
        ]
        return {"content": content, "refusal": None}


class CompletionAnswer(Answer):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def _content(self, text: str, calls: Sequence[Call], order: Order, is_first: bool) -> Json:
        return {"text": order.prompt_text + text if is_first and getattr(self._request, "echo", False) else text}

    def _logprobs(self, deltas: Sequence[Delta], order: Order) -> Json:
        """An end token has its entry too: harnesses ask for one new token, and drop the last entry unseen."""
        scores = [score for delta in deltas for score in delta.scores]
        return {
            "tokens": [self._token(score.token) for score in scores],
            "token_logprobs": [score.logprob and max(score.logprob, _LEAST_LOGPROB) for score in scores],
            "top_logprobs": list(map(self._top, scores)),
            "text_offset": [s.offset + d.tokens * len(order.prompt_text) for d in deltas for s in d.scores],
        }

    def _top(self, score: Score) -> dict[str, float] | None:
        if score.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in [*score.rivals, (score.token, score.logprob)]:
            top.setdefault(self._token(token), max(logprob, _LEAST_LOGPROB))
        return top


def _call_id() -> str:
    """Mistral's templates refuse any id but nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
