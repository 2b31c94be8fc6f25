"""Takes a POST from its body to its reply."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from abyssal._server import bodies
from abyssal._server.encoding import json_response
from abyssal._server.exchange import Exchange, Plan
from abyssal._server.service import Service
from abyssal._server.visit import Visit

_Body = TypeVar("_Body", bound=bodies.Fields)


@dataclass(frozen=True)
class Larger:
    """The rest of a handler's work, which must wait with others of its size."""

    size: int
    """Of what it reads beside the body."""
    finish: Callable[[], object]


class Post(Response, Generic[_Body]):
    def __init__(
        self, service: Service, kind: type[_Body], handle: Callable[[Service, _Body], object]
    ) -> None:
        """`handle` gives the answer or a `Plan` for generating it, or else a `Larger`."""
        super().__init__()
        self._service = service
        self._kind = kind
        self._handle = handle
        self._hung_up: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        visit: Visit = request.state.visit
        try:
            with self._service.admission.place() as hold:
                async with visit.interruptible():
                    result = await self._prepare(request, visit, hold)
                if isinstance(result, Plan):
                    with self._service.admission.body(visit) as count:
                        count(result.kept_bytes)
                        await Exchange(self._service, result, visit, hold, send).run()
                    return
            await result(scope, receive, send)
        finally:
            if self._hung_up is not None:
                self._hung_up.cancel()

    async def _prepare(
        self, request: Request, visit: Visit, hold: Callable[[int], None]
    ) -> Plan | Response:
        service = self._service
        with service.admission.body(visit) as count:
            body = await bodies.read(request, count)
            visit.has_body, request.state.connection.waiting_since = True, None
            self._hung_up = asyncio.create_task(_notice_hang_up(request, visit))
            hold(1)
            plan = functools.partial(self._plan, body)
            handled: object = await service.prompting.run(len(body), plan)
            if isinstance(handled, Larger):
                handled = await service.prompting.run(len(body) + handled.size, handled.finish)
            del body, plan
        if isinstance(handled, Plan):
            for choice in handled.choices:  # No client's salt can reach another key's pages.
                choice.request.cache_salt = f"{visit.salt}:{choice.request.cache_salt}"
            if (guide := handled.choices[0].reader.guide) is not None:
                await service.compiling.run(guide.size, guide.compile)
            return handled
        return handled if isinstance(handled, Response) else json_response(handled)

    def _plan(self, body: bytes) -> Plan | Larger | Response:
        result = self._handle(self._service, bodies.parse(self._kind, body))
        return result if isinstance(result, Plan | Larger) else json_response(result)


async def _notice_hang_up(request: Request, visit: Visit) -> None:
    await request.receive()  # After the body, that is all that can come.
    visit.hang_up()
