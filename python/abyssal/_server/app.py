"""The routes."""

import asyncio
import datetime
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from abyssal._server import (
    anthropic_messages,
    anthropic_request,
    bodies,
    openai_chat,
    openai_completions,
    tokens,
)
from abyssal._server.errors import ApiError
from abyssal._server.exchange import Exchange, Plan, json_response
from abyssal._server.guard import Guard, error_response, origin_pattern
from abyssal._server.service import Service

_Body = TypeVar("_Body", bound=bodies.Fields)


def make_app(service: Service, api_key: str | None, allowed_origins: Sequence[str]) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    origins = origin_pattern(allowed_origins)
    app.add_middleware(Guard, service=service, api_key=api_key, origins=origins)
    app.add_middleware(
        CORSMiddleware, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"]
    )

    def post(path: str, kind: type[_Body], handle: Callable[[Service, _Body], object]) -> None:
        """`handle` gives the answer, or a `Plan` for generating it."""

        def prepare(body: bytes) -> Plan | Response:
            result = handle(service, bodies.parse(kind, body))
            return result if isinstance(result, Plan) else json_response(result)

        @app.post(path)
        async def route(request: Request) -> Response:
            # Templates, tokenizers and grammars take long enough to stall other streams.
            result = await asyncio.to_thread(prepare, await bodies.read(request))
            if not isinstance(result, Plan):
                return result
            request.state.hold(len(result.choices))
            return Exchange(service, result)

    post("/v1/chat/completions", openai_chat.Body, openai_chat.plan)
    post("/v1/completions", openai_completions.Body, openai_completions.plan)
    post("/v1/messages", anthropic_request.Body, anthropic_messages.plan)
    post(
        "/v1/messages/count_tokens",
        anthropic_request.ConversationBody,
        anthropic_messages.count_tokens,
    )
    post("/tokenize", tokens.TokenizeBody, tokens.tokenize)
    post("/detokenize", tokens.DetokenizeBody, tokens.detokenize)

    @app.get("/v1/models")
    async def models() -> Response:
        page = {"has_more": False, "first_id": service.name, "last_id": service.name}
        return json_response({"object": "list", "data": [_model_card(service)]} | page)

    @app.get("/v1/models/{name:path}")
    async def model() -> Response:
        return json_response(_model_card(service))

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        response = error_response(request, ApiError(HTTPStatus(error.status_code), message))
        response.headers.update(error.headers or {})
        return response

    return app


def _model_card(service: Service) -> dict[str, Any]:
    """With the fields of both APIs."""
    started = datetime.datetime.fromtimestamp(service.started, datetime.UTC)
    return {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "abyssal",
        "max_model_len": service.prompter.max_context,
        "type": "model",
        "display_name": service.name,
        "created_at": started.isoformat(),
    }
