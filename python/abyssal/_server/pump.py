"""The thread that owns the engine, and steps it for as long as there is work."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from typing import TypeAlias

from abyssal import _core
from abyssal._server.errors import ApiError

Inbox: TypeAlias = asyncio.Queue[tuple[int, _core.Event] | ApiError]
"""Gets each event with the index of its request, or the error that ended them all."""

_log = logging.getLogger("abyssal")

# Waking the event loop takes a core from the step for half a millisecond, so where steps are
# quicker than this, their tokens travel together. A request's first and last never wait.
_DELIVERY_SECONDS = 0.05


class Ticket:
    """Requests that were submitted together. Only the pump's thread changes it."""

    def __init__(self, inbox: Inbox) -> None:
        self.inbox = inbox
        self.loop = asyncio.get_running_loop()
        self.ids: list[int] = []
        self.has_begun = False


class Pump:
    """Its methods only queue a command, which the thread carries out before the next step."""

    occupancy: _core.Occupancy
    """As of the latest step or command."""

    def __init__(self, engine: _core.Engine, ranks: _core.Ranks | None) -> None:
        self.ranks = ranks
        self.occupancy = engine.occupancy
        self._engine = engine
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[int, tuple[Ticket, int]] = {}
        self._refusal: ApiError | None = None
        self._mail: dict[Ticket, list[tuple[int, _core.Event] | ApiError]] = {}
        self._delivered = 0.0
        self._tickets: weakref.WeakSet[Ticket] = weakref.WeakSet()  # The event loop's.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="engine")
        thread.start()
        try:
            yield
        finally:
            self._commands.put(None)
            thread.join()

    def submit(self, requests: Sequence[_core.Request], inbox: Inbox) -> Ticket:
        """The requests must have passed `Engine.check`."""
        ticket = Ticket(inbox)
        self._tickets.add(ticket)
        self._commands.put(functools.partial(self._submit, ticket, requests))
        return ticket

    def cancel(self, ticket: Ticket, index: int | None = None) -> None:
        """One request of the ticket, or all."""
        chosen = slice(None) if index is None else slice(index, index + 1)
        self._commands.put(lambda: self._cancel(ticket.ids[chosen]))

    def refuse_all(self, error: ApiError) -> None:
        """Ends every request, and any that comes later, with `error`."""

        def refuse() -> None:
            self._refusal = error
            self._fail_all(error)

        self._commands.put(refuse)

    def fatal_error(self) -> ApiError | None:
        """Why no step can ever run again, if that is so."""
        failure = self.ranks.failure if self.ranks else None
        return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, failure) if failure else None

    def abandon(self, error: ApiError) -> None:
        """Ends every request from the event loop, for when the thread may be stuck in a step."""
        while self._tickets:
            self._tickets.pop().inbox.put_nowait(error)

    def _run(self) -> None:
        while True:
            try:
                if self._engine.idle:
                    self._deliver()
                if self._engine.idle or not self._commands.empty():
                    if (command := self._commands.get()) is None:
                        return
                    command()
                else:
                    self._step()
            except Exception as error:  # Such as a lack of memory. No client may wait for ever.
                if fatal := self.fatal_error():
                    self._refusal = fatal
                else:
                    _log.exception("a step failed")
                self._fail_all(fatal or _failure(error))
            self.occupancy = self._engine.occupancy

    def _submit(self, ticket: Ticket, requests: Sequence[_core.Request]) -> None:
        if self._refusal is not None:
            _send(ticket, [self._refusal])
            return
        try:
            for index, request in enumerate(requests):
                ticket.ids.append(self._engine.submit(request))
                self._owners[ticket.ids[-1]] = ticket, index
        except Exception as error:
            _send(ticket, [_failure(error)])

    def _cancel(self, ids: Sequence[int]) -> None:
        for request in ids:
            if self._owners.pop(request, None):
                self._engine.cancel(request)

    def _step(self) -> None:
        events: list[_core.Event] = []
        started = time.monotonic()
        self._engine.step_into(events)
        now = time.monotonic()
        self.occupancy = self._engine.occupancy  # Before a client that has its reply can ask.
        is_due = now + (now - started) > self._delivered + _DELIVERY_SECONDS  # After one more.
        for event in events:
            ticket, index = self._owners[event.request]
            self._mail.setdefault(ticket, []).append((index, event))
            is_last = event.finish_reason is not _core.FinishReason.NONE
            is_due = is_due or is_last or not ticket.has_begun
            ticket.has_begun = True
            if is_last:
                del self._owners[event.request]
        if is_due:
            self._deliver()

    def _deliver(self) -> None:
        mail, self._mail = self._mail, {}
        for ticket, items in mail.items():
            _send(ticket, items)
        self._delivered = time.monotonic()

    def _fail_all(self, error: ApiError) -> None:
        tickets = {ticket for ticket, _ in self._owners.values()}
        self._cancel(list(self._owners))
        self._deliver()
        for ticket in tickets:
            _send(ticket, [error])


def _send(ticket: Ticket, items: Sequence[tuple[int, _core.Event] | ApiError]) -> None:
    def deliver() -> None:
        for item in items:
            ticket.inbox.put_nowait(item)

    with contextlib.suppress(RuntimeError):  # After a forced exit, the loop is closed.
        ticket.loop.call_soon_threadsafe(deliver)


def _failure(error: Exception) -> ApiError:
    return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, f"the engine failed: {error}")
