"""The gateway's routes. It validates a request, makes a generation task for each choice, and formats the response."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from tepals.client.text.completion import Completer
from tepals.gateway.access import check_access
from tepals.gateway.config import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, GatewayConfig
from tepals.gateway.errors import ApiError, no_route, to_api_error
from tepals.gateway.head import BatchedHead
from tepals.gateway.metrics import Metrics
from tepals.gateway.requests import ChatRequest, CompletionRequest, GenerationRequest
from tepals.gateway.responses import ChatResponseBuilder, CompletionResponseBuilder, ResponseBuilder
from tepals.gateway.runner import Runner
from tepals.gateway.tasks import GenerationTask, TaskBuilder
from tepals.gateway.transport import WhileConnected, event_stream, json_response, read_json
from tepals.web.site import add_page, new_app

RequestT = TypeVar("RequestT", bound=GenerationRequest)


class Gateway:
    """The route handlers for one model."""

    def __init__(self, completer: Completer, name: str, config: GatewayConfig) -> None:
        self._completer = completer
        self._name = name
        self._tasks = TaskBuilder(completer, config)
        self._metrics = Metrics()
        self._max_bytes = MAX_BODY_BYTES_WITH_IMAGES if completer.sees_images else MAX_BODY_BYTES
        self._runner = Runner(completer, config, self._metrics)
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tepals"}

    async def models(self) -> Any:
        return {"object": "list", "data": [await self.model(self._name)]}

    async def model(self, name: str) -> Any:
        self._check_name(name)
        inputs = ["text", "image"] if self._completer.sees_images else ["text"]
        return self._card | {"max_model_len": self._completer.limit, "input_modalities": inputs}

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, "chat", ChatRequest, self._tasks.chat, ChatResponseBuilder)

    async def completions(self, request: Request) -> Response:
        return await self._generate(
            request, "completions", CompletionRequest, self._tasks.complete, CompletionResponseBuilder
        )

    def health(self) -> Any:
        if missing := self._completer.model.remote_blocks.sequence_manager.missing_blocks():
            raise no_route(missing)
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _check_name(self, name: str | None) -> None:
        if name and name != self._name:
            raise ApiError(f"This gateway serves only the model {self._name}", "model", 404, "model_not_found")

    async def _generate(
        self,
        request: Request,
        route: str,
        request_type: type[RequestT],
        build_tasks: Callable[[RequestT], list[GenerationTask]],
        builder_type: type[ResponseBuilder],
    ) -> Response:
        body = await read_json(request, self._max_bytes)
        stream_errors: list[ApiError] = []  # raised after a stream's status has been sent

        async def prepare(resources: AsyncExitStack) -> Response:
            parsed = await asyncio.to_thread(request_type.parse, body)
            self._check_name(parsed.model)
            tasks, deltas = await resources.enter_async_context(
                self._runner.running(partial(build_tasks, parsed), request.state.key)
            )
            builder = builder_type(parsed, tasks, self._name, self._tasks.vocabulary, self._completer.end_tokens)
            if parsed.stream:
                return await event_stream(builder.chunks(deltas), stream_errors.append)
            return json_response(await builder.whole(deltas))

        def count(status: int) -> None:
            self._metrics.requests.labels(route, stream_errors[0].status if stream_errors else status).inc()

        return WhileConnected(prepare, count)


def make_app(completer: Completer, name: str, config: GatewayConfig) -> FastAPI:
    """Builds the app, and replaces the model's LM head with a batched one."""
    head = BatchedHead(completer.model.get_output_embeddings())
    head.start()
    completer.model.set_output_embeddings(head)
    gateway = Gateway(completer, name, config)
    app = new_app("Tepals gateway")

    async def guard(request: Request) -> None:
        request.state.key = check_access(request, config)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(f"There is no {request.method} {request.url.path} here", status=error.status_code)
        return to_api_error(error).response()

    guarded = APIRouter(dependencies=[Depends(guard)])
    guarded.get("/v1/models")(gateway.models)
    guarded.get("/v1/models/{name:path}")(gateway.model)
    guarded.post("/v1/chat/completions")(gateway.chat_completions)
    guarded.post("/v1/completions")(gateway.completions)
    guarded.get("/metrics")(gateway.metrics)
    app.include_router(guarded)
    app.get("/health")(gateway.health)
    app.head("/health", include_in_schema=False)(gateway.health)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    if config.cors_origins:
        app.add_middleware(CORSMiddleware, allow_origins=config.cors_origins, allow_methods=["*"], allow_headers=["*"])
    add_page(app, Path(__file__).with_name("static"))
    return app
