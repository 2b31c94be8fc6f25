"""Bounds the work that the server has accepted."""

import contextlib
from collections.abc import Callable, Iterator
from http import HTTPStatus

from abyssal._server.errors import ApiError


class Admission:
    """A request holds one place from its first byte to its last, and then one for each choice."""

    def __init__(self, places: int) -> None:
        self.places = places
        self.taken = 0

    @contextlib.contextmanager
    def place(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that changes how many places are held."""
        held = 0

        def hold(count: int) -> None:
            nonlocal held
            if count > self.places:  # To wait would not help.
                message = f"{count} choices are more than the {self.places} that the server holds"
                raise ApiError(HTTPStatus.BAD_REQUEST, message)
            if self.taken - held + count > self.places:
                message = f"the queue is full: the server holds at most {self.places} sequences"
                raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, message)
            self.taken += count - held
            held = count

        hold(1)
        try:
            yield hold
        finally:
            self.taken -= held
