"""What every request passes first, and what turns any refusal into a response."""

from http import HTTPStatus
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from abyssal._errors import Error
from abyssal._server import page
from abyssal._server.access import Access
from abyssal._server.encoding import json_response
from abyssal._server.errors import ApiError
from abyssal._server.log import logger
from abyssal._server.service import Service
from abyssal._server.visit import Visit

# The page must load before it can ask for a key.
_WITHOUT_KEY = {"/health", *page.FILES}
_QUIET = {"/metrics", *_WITHOUT_KEY}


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
    def __init__(self, app: ASGIApp, service: Service, access: Access) -> None:
        self._app = app
        self._service = service
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A redirect, as is usual for a trailing slash, would repeat the Host that was sent.
        scope["path"] = scope["path"].rstrip("/") or "/"
        request = Request(scope)

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = int(message["status"])
                # Never the path as sent, of which there could be any number.
                route = getattr(scope.get("route"), "path", "other")
                self._service.metrics.responses.labels(route, visit.status).inc()
            await send(message)

        with request.state.connection.serving(), self._service.visit() as visit:
            request.state.visit = visit
            if refusal := await self._pass_on(request, visit, receive, send_counted):
                visit.outcome = refusal.name
                if visit.status is None:
                    await error_response(request, refusal)(scope, receive, send_counted)
        if scope["path"] not in _QUIET or visit.status != HTTPStatus.OK:
            logger.info("%s %s %s", request.method[:10], quote(scope["path"][:60]), visit.summary())

    async def _pass_on(
        self, request: Request, visit: Visit, receive: Receive, send: Send
    ) -> ApiError | None:
        try:
            self._access.check_caller(request.headers)
            if request.scope["path"] not in _WITHOUT_KEY:
                visit.key = self._access.key_number(request.headers)
                visit.salt = self._access.salt_of(visit.key)
            await self._app(request.scope, receive, send)
        except ClientDisconnect:
            visit.outcome = "disconnected"
        except ApiError as error:
            return error.with_traceback(None)  # Its frames hold the body.
        except Error as error:
            return ApiError.of_bad_input(error, self._service.without_paths(str(error)))
        except Exception:
            logger.exception("a request failed")
            return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed: see its log")
        return None
