"""Runs a request's choices and writes their reply, for as long as the client is there."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Protocol

from starlette.requests import ClientDisconnect
from starlette.types import Send

from abyssal import _core
from abyssal._chat.conformance import SlowCheckError
from abyssal._chat.reply import Delta
from abyssal._errors import Error
from abyssal._server.encoding import json_pieces
from abyssal._server.engine_thread import Ticket
from abyssal._server.errors import ApiError
from abyssal._server.service import Choice, Service
from abyssal._server.visit import Visit

KEEP_ALIVE_SECONDS = 1.0
_QUICK_CHECK_SECONDS = 0.05

# The event loop is given up after so many.
_BATCH_EVENTS = 64
_CHUNK_CHARACTERS = 1 << 16

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class Writer(Protocol):
    """One API's form of a reply. All but `whole` give server-sent events."""

    def start(self) -> str: ...

    def keep_alive(self) -> str:
        """After a silence."""

    def token(self, index: int, deltas: list[Delta]) -> Iterable[str]:
        """After the choice at `index` has read a token."""

    def end(self) -> str: ...

    def failure(self, error: ApiError) -> str: ...

    def whole(self) -> dict[str, Any]:
        """For `json_pieces`."""


@dataclass(frozen=True)
class Plan:
    choices: Sequence[Choice]
    writer: Writer
    streamed: bool
    kept_bytes: int = 0
    """Of JSON that the writer keeps to the end, beside the prompts."""


class Exchange:
    def __init__(
        self, service: Service, plan: Plan, visit: Visit, hold: Callable[[int], None], send: Send
    ) -> None:
        """`hold` sets how many places in the queue the request takes."""
        self._service = service
        self._plan = plan
        self._visit = visit
        self._hold = hold
        self._body = _Body(send, _STREAM_HEADERS if plan.streamed else _JSON_HEADERS, visit)
        self._in_engine = set(range(len(plan.choices)))

    async def run(self) -> None:
        completions = [choice.reader.completion for choice in self._plan.choices]
        self._hold(len(completions))
        self._visit.completions = completions
        await (self._stream() if self._plan.streamed else self._whole())

    async def _whole(self) -> None:
        async with self._visit.interruptible(), aclosing(self._tokens()) as tokens:
            async for _ in tokens:
                pass
        await self._body.add(json_pieces(self._plan.writer.whole()))
        await self._body.flush(is_last=True)

    async def _stream(self) -> None:
        writer, body = self._plan.writer, self._body
        await body.add([writer.start()])
        await body.flush()
        try:
            async with self._visit.interruptible(), aclosing(self._tokens()) as tokens:
                async for token in tokens:
                    if token is not None:
                        await body.add(writer.token(*token))
                    # Tokens can be as silent as a prompt, since a call is held back whole.
                    elif body.pending or time.monotonic() - body.sent_at >= KEEP_ALIVE_SECONDS:
                        await body.add([] if body.pending else [writer.keep_alive()])
                        await body.flush()
            await body.add([writer.end()])
        except ApiError as error:
            self._visit.outcome = error.name
            # An event that was being written is left broken, and the next must still be read.
            await body.add(["\n\n", writer.failure(error)])
        await body.flush(is_last=True)

    async def _tokens(self) -> AsyncGenerator[tuple[int, list[Delta]] | None, None]:
        """What each token adds to its choice, and None after each batch of them or a silence.

        Closing this cancels whatever still runs.
        """
        service, choices = self._service, self._plan.choices
        ticket, submitted = Ticket(self._release), time.monotonic()
        service.engine_thread.submit(
            ticket, [(choice.request, choice.constraint) for choice in choices]
        )
        running = len(choices)
        try:
            while running:
                for index, event in await _next_batch(ticket):
                    if self._visit.first_token_seconds is None:
                        self._visit.first_token_seconds = time.monotonic() - self._visit.started
                        service.metrics.first_token.observe(time.monotonic() - submitted)
                    # The engine may give more before it learns of a stop string.
                    if (reader := choices[index].reader).finished:
                        continue
                    deltas = self._read(choices[index], event)
                    if reader.finished:
                        running -= 1
                        service.engine_thread.cancel(ticket, index)
                        self._release(index)
                        await self._check(choices[index])
                    yield index, deltas
                yield None
            reasons = {str(choice.reader.completion.finish_reason) for choice in choices}
            self._visit.outcome = ",".join(sorted(reasons))
        except ApiError as error:
            if error.status is HTTPStatus.INTERNAL_SERVER_ERROR:
                service.health.suspect()
            raise
        finally:
            service.engine_thread.cancel(ticket)
            self._in_engine.clear()
            self._hold(0)
            for choice in choices:
                service.metrics.count(choice.reader.completion)

    def _release(self, index: int) -> None:
        self._in_engine.discard(index)
        self._hold(len(self._in_engine))

    def _read(self, choice: Choice, event: _core.Event) -> list[Delta]:
        if event.constraint_failed:
            raise _nonconforming(event.error)
        if event.token is None:
            self._service.engine_thread.check()
            message = self._service.without_paths(event.error)
            raise ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, message)
        if not choice.reader.completion.token_ids:
            choice.prompt_logprobs = event.prompt_logprobs
            self._service.health.trust()
        return choice.reader.read(event)

    async def _check(self, choice: Choice) -> None:
        """A small schema can take long too, so only a try tells which lane it belongs in."""
        reader, lanes = choice.reader, self._service.checking
        try:
            if reader.guide is not None:
                with suppress(SlowCheckError):
                    return await lanes.run(0, lambda: reader.check(_QUICK_CHECK_SECONDS))
                await lanes.run(math.inf, reader.check)
        except Error as error:
            raise _nonconforming(str(error)) from None


class _Body:
    """Sends text in chunks of a bounded size. What fits in one goes with its length."""

    def __init__(self, send: Send, headers: list[tuple[bytes, bytes]], visit: Visit) -> None:
        self.pending = 0
        self.sent_at = 0.0
        self._send = send
        self._headers = headers
        self._visit = visit
        self._pieces: list[str] = []

    async def add(self, pieces: Iterable[str]) -> None:
        for piece in pieces:
            self._pieces.append(piece)
            self.pending += len(piece)
            if self.pending >= _CHUNK_CHARACTERS:
                await self.flush()

    async def flush(self, is_last: bool = False) -> None:
        if self._visit.is_gone:
            raise ClientDisconnect
        data = "".join(self._pieces).encode()
        if self._visit.status is None:
            length = [(b"content-length", b"%d" % len(data))] if is_last else []
            headers = self._headers + length
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        self._pieces, self.pending, self.sent_at = [], 0, time.monotonic()
        await asyncio.sleep(0)


def _nonconforming(message: str) -> ApiError:
    return ApiError(HTTPStatus.BAD_REQUEST, message, code="schema_violation")


async def _next_batch(ticket: Ticket) -> list[tuple[int, _core.Event]]:
    inbox = ticket.inbox
    await asyncio.sleep(0)  # A full inbox would never make us wait.
    try:
        async with asyncio.timeout(KEEP_ALIVE_SECONDS):
            items = [await inbox.get()]
    except TimeoutError:
        return []
    items += [inbox.get_nowait() for _ in range(min(inbox.qsize(), _BATCH_EVENTS))]
    events = [item for item in items if not isinstance(item, ApiError)]
    errors = [item for item in items if isinstance(item, ApiError)]
    if errors and not events:
        raise errors[0]
    if errors:
        inbox.put_nowait(errors[0])
    return events
