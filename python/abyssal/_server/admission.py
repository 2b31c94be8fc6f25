"""Bounds the work that the server has accepted, and the bodies that it holds."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from abyssal._server.errors import ApiError
from abyssal._server.visit import Visit

BODY_BYTES = 128 << 20
LARGE_BODY = 2 << 20  # Such bodies may fill only half, so that they keep out no ordinary one.
SMALL_BODY = 32 << 10  # Such bodies always pass.
SLOW_BODY_SECONDS = 2  # One that has taken so long gives way when room is short.


class Admission:
    def __init__(self, places: int) -> None:
        self.places = places
        self.taken = 0
        self._body_bytes = 0
        self._bodies: dict[Visit, int] = {}

    @contextlib.contextmanager
    def place(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that sets how many places are held.

        A request holds one while it is prepared, and then one for each choice that has not ended.
        It holds none while the server only waits for its client.
        """
        held = 0

        def hold(count: int) -> None:
            nonlocal held
            if count > self.places:  # To wait would not help.
                message = f"{count} choices are more than the {self.places} that the server holds"
                raise ApiError(HTTPStatus.BAD_REQUEST, message)
            if self.taken - held + count > self.places:
                message = f"the queue is full: the server holds at most {self.places} sequences"
                raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, message, code="rate_limit_exceeded")
            self.taken += count - held
            held = count

        try:
            yield hold
        finally:
            hold(0)

    @contextlib.contextmanager
    def body(self, visit: Visit) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts more bytes of the visit's body."""
        try:
            yield functools.partial(self._count, visit)
        finally:
            self._body_bytes -= self._bodies.pop(visit, 0)

    def _count(self, visit: Visit, more: int) -> None:
        size = self._bodies.get(visit, 0) + more
        limit = BODY_BYTES // 2 if size > LARGE_BODY else BODY_BYTES
        while size > SMALL_BODY and self._body_bytes + more > limit:
            since = time.monotonic() - SLOW_BODY_SECONDS
            slow = (each for each in self._bodies if each.started < since and not each.has_body)
            if (oldest := next(slow, visit)) is visit:
                message = "the server holds too many large requests"
                raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, message, code="rate_limit_exceeded")
            oldest.interrupt(ApiError(HTTPStatus.REQUEST_TIMEOUT, "the body came too slowly"))
            self._body_bytes -= self._bodies.pop(oldest)
        self._body_bytes += more
        self._bodies[visit] = size
