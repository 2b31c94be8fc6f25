"""Keeps finished responses in memory, so that later requests can go on from them."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from http import HTTPStatus

from abyssal._server.errors import ApiError

MAX_BYTES = 256 << 20
MAX_RESPONSES = 4096


@dataclass(frozen=True)
class Stored:
    """In JSON. It has its whole past, so it needs no other entry."""

    items: bytes
    """The conversation that it answered."""
    response: bytes

    @property
    def size(self) -> int:
        return len(self.items) + len(self.response)


_Place = tuple[int | None, str]  # The number of an API key, and a response's id.


class Store:
    """What was used longest ago gives way. Threads may share it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[_Place, Stored] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, place: _Place, stored: Stored) -> None:
        """The place must be new."""
        with self._lock:
            self._entries[place] = stored
            self._bytes += stored.size
            while self._bytes > MAX_BYTES or len(self._entries) > MAX_RESPONSES:
                self._bytes -= self._entries.popitem(last=False)[1].size

    def get(self, place: _Place) -> Stored | None:
        with self._lock:
            if place in self._entries:
                self._entries.move_to_end(place)
            return self._entries.get(place)

    def pop(self, place: _Place) -> Stored | None:
        with self._lock:
            if stored := self._entries.pop(place, None):
                self._bytes -= stored.size
            return stored


@dataclass(frozen=True)
class Shelf:
    """The part of the store that one API key can reach."""

    store: Store
    key: int | None

    def put(self, name: str, stored: Stored) -> None:
        self.store.put((self.key, name), stored)

    def get(self, name: str) -> Stored:
        if stored := self.store.get((self.key, name)):
            return stored
        raise ApiError(HTTPStatus.NOT_FOUND, _absence(name))

    def previous(self, name: str) -> Stored:
        if stored := self.store.get((self.key, name)):
            return stored
        message = f"{_absence(name)}. Send the whole conversation as input"
        code = "previous_response_not_found"
        raise ApiError(HTTPStatus.BAD_REQUEST, message, "previous_response_id", code)

    def delete(self, name: str) -> None:
        if not self.store.pop((self.key, name)):
            raise ApiError(HTTPStatus.NOT_FOUND, _absence(name))


def _absence(name: str) -> str:
    causes = "it was never stored, was deleted, gave way to newer ones, or the server has restarted"
    return f"the response {name[:100]!r} was not found: {causes}"
