"""Runs a request's choices and writes their reply, for as long as the client is there."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from abyssal import _core
from abyssal._chat.scanner import Delta
from abyssal._chat.schemas import SCHEMA_FAILURE
from abyssal._errors import Error
from abyssal._reader import to_logprobs
from abyssal._server.errors import ApiError
from abyssal._server.pump import Inbox
from abyssal._server.service import Choice, Service

KEEP_ALIVE_SECONDS = 1.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class Writer(Protocol):
    """One API's form of a reply. All but `whole` give server-sent events."""

    keep_alive: str

    def token(self, index: int, deltas: list[Delta]) -> str:
        """After the choice at `index` has read a token."""

    def end(self) -> str: ...

    def failure(self, error: ApiError) -> str: ...

    def whole(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Plan:
    choices: Sequence[Choice]
    writer: Writer
    streamed: bool


# In ASCII, since some clients split events at U+2028 and the like.
to_json = json.JSONEncoder(separators=(",", ":")).encode


def json_response(value: object, status: int = HTTPStatus.OK) -> Response:
    return Response(to_json(value), status, media_type="application/json")


class Exchange(Response):
    def __init__(self, service: Service, plan: Plan) -> None:
        super().__init__()
        self._service = service
        self._plan = plan

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that can still be received is the client's leaving.
        hung_up = asyncio.ensure_future(receive())
        reply = asyncio.ensure_future(
            self._stream(send) if self._plan.streamed else self._whole(scope, receive, send)
        )
        try:
            await asyncio.wait([reply, hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hung_up.cancel()
            reply.cancel()
        await asyncio.wait([reply])
        if not reply.cancelled():
            reply.result()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._batches()) as batches:
            async for batch in batches:
                for index, event in batch:
                    self._read(index, event)
        response = await asyncio.to_thread(lambda: json_response(self._plan.writer.whole()))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(events: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": more})

        writer = self._plan.writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        written = time.monotonic()
        events: list[str] = []
        try:
            async with aclosing(self._batches()) as batches:
                async for batch in batches:
                    for index, event in batch:
                        if (deltas := self._read(index, event)) is not None:
                            events.append(writer.token(index, deltas))
                    # Tokens can be as silent as a prompt: an argument may be held back whole.
                    is_due = not batch or time.monotonic() - written > KEEP_ALIVE_SECONDS
                    if any(events) or is_due:
                        await write("".join(events) or writer.keep_alive)
                        written = time.monotonic()
                    events.clear()
            events.append(writer.end())
        except ApiError as error:
            events.append(writer.failure(error))
        await write("".join(events), more=False)

    def _read(self, index: int, event: _core.Event) -> list[Delta] | None:
        """None for an event that the engine gave before it learned of a stop string."""
        choice = self._plan.choices[index]
        if choice.reader.finished:
            return None
        if not choice.reader.completion.token_ids:
            choice.prompt_logprobs = list(map(to_logprobs, event.prompt_logprobs))
        try:
            return choice.reader.read(event)
        except Error as error:
            # The engine passes on only the text of a constraint's exception.
            is_clients = str(error).startswith(SCHEMA_FAILURE)
            status = HTTPStatus.BAD_REQUEST if is_clients else HTTPStatus.INTERNAL_SERVER_ERROR
            raise ApiError(status, str(error)) from None

    async def _batches(self) -> AsyncGenerator[list[tuple[int, _core.Event]], None]:
        """The events as they come, until the caller has read each choice to its end.

        A batch is empty after a silence. Closing this cancels whatever still runs.
        """
        pump, metrics, choices = self._service.pump, self._service.metrics, self._plan.choices
        inbox: Inbox = asyncio.Queue()
        ticket = pump.submit([choice.request for choice in choices], inbox)
        submitted: float | None = time.monotonic()
        running = set(range(len(choices)))
        try:
            while running:
                batch = await _next_batch(inbox)
                if batch and submitted is not None:
                    metrics.first_token.observe(time.monotonic() - submitted)
                    submitted = None
                yield batch
                for index in {index for index, _ in batch if choices[index].reader.finished}:
                    running.discard(index)
                    pump.cancel(ticket, index)
        finally:
            pump.cancel(ticket)
            for choice in choices:
                metrics.count(choice.reader.completion)


async def _next_batch(inbox: Inbox) -> list[tuple[int, _core.Event]]:
    try:
        async with asyncio.timeout(KEEP_ALIVE_SECONDS):
            items = [await inbox.get()]
    except TimeoutError:
        return []
    items += [inbox.get_nowait() for _ in range(inbox.qsize())]
    events = [item for item in items if not isinstance(item, ApiError)]
    errors = [item for item in items if isinstance(item, ApiError)]
    if errors and not events:
        raise errors[0]
    if errors:
        inbox.put_nowait(errors[0])
    return events
