"""The thread that owns the engine, and steps it for as long as there is work."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TypeAlias

from abyssal import _core
from abyssal._chat.constraint import Constraint
from abyssal._errors import Error
from abyssal._runtime.delivery import EventDelivery
from abyssal._server.errors import ApiError
from abyssal._server.log import logger

Mail: TypeAlias = tuple[int, _core.Event] | ApiError
"""An event with the index of its request, or the error that ended them all."""
Work: TypeAlias = Sequence[tuple[_core.Request, Constraint | None]]

# Waking the event loop takes a core from the step for half a millisecond, so where steps are
# quicker than this, their tokens travel together. A request's first and last never wait.
_DELIVERY_SECONDS = 0.05


class Ticket:
    """Requests that are submitted together."""

    def __init__(self, on_end: Callable[[int], None] = lambda _: None) -> None:
        """`on_end` gets the index of each that ends, whether or not anybody reads the inbox."""
        self.inbox: asyncio.Queue[Mail] = asyncio.Queue()
        self.ids: list[int] = []  # Like `has_begun`, the engine thread's own.
        self.has_begun = False
        self._loop = asyncio.get_running_loop()
        self._on_end = on_end

    def send(self, items: Sequence[Mail]) -> None:
        with contextlib.suppress(RuntimeError):  # After the server's end, the loop is closed.
            self._loop.call_soon_threadsafe(self._receive, items)

    def _receive(self, items: Sequence[Mail]) -> None:
        for item in items:
            self.inbox.put_nowait(item)
            if not isinstance(item, ApiError) and _is_last(item[1]):
                self._on_end(item[0])


@dataclass
class _Sequence:
    id: int
    ticket: Ticket
    index: int
    constraint: Constraint | None
    inbox: deque[_core.Event] = field(default_factory=deque)


class EngineThread:
    """Its methods only queue a command, which the thread carries out before the next step."""

    occupancy: _core.Occupancy
    """As of the latest step or command."""

    def __init__(
        self, engine: _core.Engine, ranks: _core.Ranks | None, censor: Callable[[str], str]
    ) -> None:
        """`censor` makes a message fit for a client."""
        self.ranks = ranks
        self.occupancy = engine.occupancy
        self._engine = engine
        self._censor = censor
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._sequences: dict[int, _Sequence] = {}
        self._events = EventDelivery(engine, self._sequences)
        self._clients: set[Ticket] = set()
        self._masks = ThreadPoolExecutor(1, "masks")
        self._mail: dict[Ticket, list[Mail]] = {}
        self._delivered = 0.0
        self._has_logged_failure = False

    @property
    def expert_reads(self) -> _core.ExpertReads:
        return self._engine.expert_reads

    @property
    def expert_shares(self) -> _core.ExpertShares:
        return self._engine.expert_shares

    @property
    def disk_cache_totals(self) -> _core.DiskCacheTotals:
        return self._engine.disk_cache_totals

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="engine")
        thread.start()
        try:
            yield
        finally:
            self._commands.put(None)
            thread.join()
            self._masks.shutdown(cancel_futures=True)

    def submit(self, ticket: Ticket, work: Work) -> None:
        """The requests must have passed `Engine.check`."""
        self._commands.put(functools.partial(self._submit, ticket, work))

    def cancel(self, ticket: Ticket, index: int | None = None) -> None:
        """One request of the ticket, or all."""
        chosen = slice(None) if index is None else slice(index, index + 1)
        self._commands.put(lambda: self._cancel(ticket.ids[chosen]))

    def check(self) -> None:
        """Raises if no step can ever run again."""
        if failure := (self.ranks and self.ranks.failure) or self._engine.failure:
            if not self._has_logged_failure and not (self.ranks and self.ranks.failure):
                self._has_logged_failure = True
                logger.error("%s", failure)
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, self._censor(failure))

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
                self._fail_all(self._failure(error))
            self.occupancy = self._engine.occupancy

    def _submit(self, ticket: Ticket, work: Work) -> None:
        try:
            for index, (request, constraint) in enumerate(work):
                ticket.ids.append(request_id := self._engine.submit(request))
                self._sequences[request_id] = _Sequence(request_id, ticket, index, constraint)
                self._engine.set_priority(request_id, min(index, 1))
                self._clients.add(ticket)
        except Exception as error:
            ticket.send([self._failure(error)])

    def _cancel(self, ids: Sequence[int]) -> None:
        for request in ids:
            if request in self._sequences:
                self._engine.cancel(request)
                self._forget(request)

    def _forget(self, request: int) -> None:
        """Every client's first sequence runs before any client's second."""
        ticket = self._sequences.pop(request).ticket
        if (first := next(filter(self._sequences.__contains__, ticket.ids), None)) is not None:
            self._engine.set_priority(first, 0)
        else:
            self._clients.discard(ticket)

    def _step(self) -> None:
        started = time.monotonic()
        try:
            self._events.step()
        except Error as error:  # Such as a read that failed. The next step tells those it concerns.
            self.check()
            logger.error("a step failed: %s", error)
            return
        now = time.monotonic()
        self.occupancy = self._engine.occupancy  # Before a client that has its reply can ask.
        is_due = now + (now - started) > self._delivered + _DELIVERY_SECONDS  # After one more.
        latest: dict[int, int | None] = {}
        for sequence in self._events.deliver():
            event = sequence.inbox.popleft()
            latest[sequence.id] = event.token
            self._mail.setdefault(sequence.ticket, []).append((sequence.index, event))
            is_due = is_due or _is_last(event) or not sequence.ticket.has_begun
            sequence.ticket.has_begun = True
            if _is_last(event):
                self._forget(event.request)
        if len(self._clients) > 1:
            for request, token in latest.items():
                if request in self._sequences and token is not None:
                    self._mask_apart_if_slow(self._sequences[request], token)
        if is_due:
            self._deliver()

    def _mask_apart_if_slow(self, sequence: _Sequence, latest: int) -> None:
        """The sequence sits out the others' steps until its grammar has the next mask."""
        if sequence.constraint is None or not sequence.constraint.is_slow:
            return

        def compute(constraint: Constraint) -> None:
            if sequence.id in self._sequences:
                constraint.prepare(latest)
                self._commands.put(lambda: self._engine.resume(sequence.id))

        self._engine.pause(sequence.id, keep=True)
        self._masks.submit(compute, sequence.constraint)

    def _deliver(self) -> None:
        mail, self._mail = self._mail, {}
        for ticket, items in mail.items():
            ticket.send(items)
        self._delivered = time.monotonic()

    def _fail_all(self, error: ApiError) -> None:
        tickets = {sequence.ticket for sequence in self._sequences.values()}
        self._cancel(list(self._sequences))
        self._deliver()
        for ticket in tickets:
            ticket.send([error])

    def _failure(self, error: Exception) -> ApiError:
        try:
            self.check()
        except ApiError as lasting:
            return lasting
        logger.exception("the engine failed: %s", error)
        return ApiError(
            HTTPStatus.INTERNAL_SERVER_ERROR, self._censor(f"the engine failed: {error}")
        )


def _is_last(event: _core.Event) -> bool:
    return event.finish_reason is not _core.FinishReason.NONE
