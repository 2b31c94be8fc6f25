"""What every request passes first, and what turns any refusal into a response."""

import contextlib
import hmac
import logging
import re
from collections.abc import Sequence
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from abyssal._errors import Error
from abyssal._server.errors import ApiError
from abyssal._server.exchange import json_response
from abyssal._server.service import Service

_log = logging.getLogger("abyssal")


def origin_pattern(allowed: Sequence[str]) -> str:
    """Pages served from this machine, applications with a scheme of their own, and `allowed`."""
    local = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
    applications = r"(app|tauri|vscode-webview|vscode-file)://.*"
    listed = (".*" if origin == "*" else re.escape(origin.rstrip("/")) for origin in allowed)
    return "|".join([local, applications, *listed])


def error_response(request: Request, error: ApiError) -> Response:
    path = request.scope["path"]
    is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
    body = error.for_anthropic() if is_anthropic else error.for_openai()
    response = json_response(body, error.status)
    if error.status is HTTPStatus.TOO_MANY_REQUESTS:
        response.headers["retry-after"] = "1"
    if error.status is HTTPStatus.UNAUTHORIZED:
        response.headers["www-authenticate"] = "Bearer"
    return response


class Guard:
    def __init__(self, app: ASGIApp, service: Service, api_key: str | None, origins: str) -> None:
        self._app = app
        self._service = service
        self._api_key = api_key
        self._origins = re.compile(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, has_started = Request(scope), False

        async def send_counted(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                # Never the path as sent, of which there could be any number.
                route = getattr(scope.get("route"), "path", "other")
                self._service.metrics.responses.labels(route, int(message["status"])).inc()
            await send(message)

        try:
            await self._pass_on(request, receive, send_counted)
            return
        except ClientDisconnect:
            return
        except ApiError as error:
            refusal = error
        except Error as error:
            refusal = ApiError.of_bad_input(error, self._service.without_paths(str(error)))
        except Exception:
            _log.exception("a request failed")
            refusal = ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed: see its log")
        if not has_started:
            await error_response(request, refusal)(scope, receive, send_counted)

    async def _pass_on(self, request: Request, receive: Receive, send: Send) -> None:
        # A browser lets any page send a request to this machine, if not read the answer.
        origin = request.headers.get("origin")
        if origin is not None and not self._origins.fullmatch(origin):
            message = "pages of this origin may not use the server: see --allow-origin"
            raise ApiError(HTTPStatus.FORBIDDEN, message)
        if request.scope["path"] != "/health" and not self._has_key(request):
            raise ApiError(HTTPStatus.UNAUTHORIZED, "the API key is missing or wrong")
        with contextlib.ExitStack() as held:
            if request.method == "POST":
                request.state.hold = held.enter_context(self._service.admission.place())
            await self._app(request.scope, receive, send)

    def _has_key(self, request: Request) -> bool:
        if self._api_key is None:
            return True
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = (
            bearer if scheme.lower() == "bearer" else "",
            request.headers.get("x-api-key", ""),
        )
        key = self._api_key.encode()
        return any(hmac.compare_digest(each.strip().encode("latin-1"), key) for each in offered)
