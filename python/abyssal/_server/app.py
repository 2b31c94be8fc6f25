"""The routes."""

import datetime
import functools
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from abyssal._server import bodies, page
from abyssal._server.access import Access
from abyssal._server.apis import (
    anthropic_messages,
    anthropic_request,
    openai_chat,
    openai_completions,
    openai_request,
    responses,
    responses_request,
    tokens,
)
from abyssal._server.encoding import json_response
from abyssal._server.errors import ApiError
from abyssal._server.guard import Guard, error_response
from abyssal._server.route import Post
from abyssal._server.service import Service
from abyssal._server.store import Shelf, Store

_Body = TypeVar("_Body", bound=bodies.Fields)


def make_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(Guard, service=service, access=access)
    origins = access.origins.pattern
    app.add_middleware(
        CORSMiddleware, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"]
    )

    def post(path: str, kind: type[_Body], handle: Callable[[Service, _Body], object]) -> None:
        @app.post(path)
        async def route() -> Response:
            return Post(service, kind, handle)

    post("/v1/chat/completions", openai_request.Body, openai_chat.plan)
    post("/v1/completions", openai_completions.Body, openai_completions.plan)
    post("/v1/messages", anthropic_request.Body, anthropic_messages.plan)
    post(
        "/v1/messages/count_tokens",
        anthropic_request.ConversationBody,
        anthropic_messages.count_tokens,
    )
    post("/tokenize", tokens.TokenizeBody, tokens.tokenize)
    post("/detokenize", tokens.DetokenizeBody, tokens.detokenize)
    _add_responses(app, service)
    for path in page.FILES:
        app.add_api_route(path, page.respond, methods=["GET", "HEAD"])

    @app.get("/v1/models")
    async def models() -> Response:
        paging = {"has_more": False, "first_id": service.name, "last_id": service.name}
        return json_response({"object": "list", "data": [_model_card(service)]} | paging)

    @app.get("/v1/models/{name:path}")
    async def model() -> Response:
        return json_response(_model_card(service))

    @app.get("/health")
    async def health() -> Response:
        await service.health.check()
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


def _add_responses(app: FastAPI, service: Service) -> None:
    store = Store()

    def shelf(request: Request) -> Shelf:
        return Shelf(store, request.state.visit.key)

    @app.post("/v1/responses")
    async def create(request: Request) -> Response:
        handle = functools.partial(responses.plan, shelf(request))
        return Post(service, responses_request.Body, handle)

    @app.post("/v1/responses/input_tokens")
    async def count(request: Request) -> Response:
        handle = functools.partial(responses.count_tokens, shelf(request))
        return Post(service, responses_request.ConversationBody, handle)

    @app.get("/v1/responses/{name}")
    async def retrieve(request: Request, name: str) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise bodies.unsupported("stream", "a stored response comes whole")
        return Response(shelf(request).get(name).response, media_type="application/json")

    @app.delete("/v1/responses/{name}")
    async def delete(request: Request, name: str) -> Response:
        shelf(request).delete(name)
        return json_response({"id": name, "object": "response.deleted", "deleted": True})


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
