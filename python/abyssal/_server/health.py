"""Whether requests would succeed."""

import asyncio
from http import HTTPStatus

from abyssal import _core
from abyssal._server.engine_thread import EngineThread, Ticket
from abyssal._server.errors import ApiError

_PROBE_WAIT_SECONDS = 0.5


class Health:
    """One failed request proves nothing, so the model is then tried on a prompt of one token."""

    def __init__(self, engine_thread: EngineThread) -> None:
        self._engine_thread = engine_thread
        self._is_suspect = False
        self._fault: str | None = None
        self._probe: asyncio.Task[None] | None = None

    def suspect(self) -> None:
        self._is_suspect = True

    def trust(self) -> None:
        self._is_suspect, self._fault = False, None

    async def check(self) -> None:
        self._engine_thread.check()
        if self._is_suspect:
            if self._probe is None or self._probe.done():
                self._probe = asyncio.create_task(self._try_a_token())
            await asyncio.wait([self._probe], timeout=_PROBE_WAIT_SECONDS)
        if self._fault is not None:
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, self._fault)

    async def _try_a_token(self) -> None:
        request, ticket = _core.Request(), Ticket()
        request.prompt, request.max_tokens = [0], 1
        self._engine_thread.submit(ticket, [(request, None)])
        item = await ticket.inbox.get()
        if isinstance(item, ApiError) or item[1].token is None:
            self._fault = str(item) if isinstance(item, ApiError) else item[1].error
        else:
            self.trust()
