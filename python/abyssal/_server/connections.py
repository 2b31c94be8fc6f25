"""Accepts connections, and closes those that keep the server waiting."""

import asyncio
import contextlib
import functools
import math
import os
import resource
import select
import socket
import time
from collections.abc import Iterator

from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

PATIENCE_SECONDS = 30
"""For the headers of a first request, for a pause in a body, and for a client that doesn't read."""
IDLE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none sends a request into a closing one."""

_IDLE_CONNECTIONS = 1024  # Beside one for each place in the queue.
_MOST_BLOCKED = 64  # Each may hold a large reply.
_SWEEP_SECONDS = 0.25


class Connection(H11Protocol):
    """A request finds it in its scope's state."""

    blocked_since: float | None = None
    """When the client last took any of what waits to be sent."""
    waiting_since: float | None = None
    """When the server began to wait for a request, or for its body."""
    closes_at = math.inf
    _requests = 0
    _unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}
        transport.set_write_buffer_limits(0)  # So that any byte which can't be sent counts.
        self._wait(PATIENCE_SECONDS)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.blocked_since = time.monotonic()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.blocked_since = None

    def send_400_response(self, msg: str) -> None:
        """For what is not HTTP. That may come in a body, when a handler is already at work."""
        is_answered = self.cycle is not None and self.cycle.response_started
        if self.cycle is not None:
            self.cycle.disconnected = True
        if is_answered:
            self.transport.close()
        else:
            super().send_400_response(msg)

    def is_lost(self, now: float) -> bool:
        """Whether the client has gone, or has kept the server waiting for too long."""
        if not self.transport.is_reading() and not self.transport.is_closing():
            # With more input pending, nothing reads far enough to find its end.
            poller = select.poll()
            poller.register(self.transport.get_extra_info("socket"), select.POLLRDHUP)
            if self.waiting_since is None and poller.poll(0):
                return True
        if self.blocked_since is None:
            return now > self.closes_at
        unsent, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._unsent < unsent:
            self.blocked_since = now
        return now > self.blocked_since + PATIENCE_SECONDS

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self._requests += 1
        self._wait(math.inf)  # A body has deadlines of its own.
        try:
            yield
        finally:
            self._requests -= 1
            if self._requests == 0:
                self._wait(IDLE_SECONDS)

    def _wait(self, seconds: float) -> None:
        self.waiting_since = time.monotonic()
        self.closes_at = self.waiting_since + seconds


class Connections:
    def __init__(self, config: Config, state: ServerState, places: int) -> None:
        self._config = config
        self._state = state
        self._limit = _room_for(places + _IDLE_CONNECTIONS)

    async def accept(self, listener: socket.socket) -> None:
        """At the limit, a newcomer displaces whoever has kept the server waiting the longest."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        opening: set[asyncio.Task[None]] = set()  # So that a burst takes one turn of the loop.
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
                opening.add(task := asyncio.create_task(self._open(accepted)))
                task.add_done_callback(opening.discard)
                if len(self._state.connections) + len(opening) > self._limit:
                    await asyncio.wait(opening)
                    if len(self._state.connections) > self._limit:
                        self._displace()
            except OSError:  # Such as a lack of files. Newcomers wait in the kernel's queue.
                self._displace()
                await asyncio.sleep(_SWEEP_SECONDS)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now, everyone = time.monotonic(), self._all()
            lost = [each for each in everyone if each.is_lost(now)]
            blocked = [each for each in everyone if (each.blocked_since or now) < now - 1]
            for connection in lost + sorted(blocked, key=_silent_since)[:-_MOST_BLOCKED]:
                connection.transport.abort()

    def abort_all(self) -> None:
        for connection in self._all():
            connection.transport.abort()

    async def _open(self, accepted: socket.socket) -> None:
        new = functools.partial(Connection, self._config, self._state, {})
        with contextlib.suppress(OSError):  # Its client has left already.
            await asyncio.get_running_loop().connect_accepted_socket(new, accepted)

    def _displace(self) -> None:
        oldest = min(self._all(), key=_silent_since, default=None)
        if oldest is not None and _silent_since(oldest) < math.inf:
            oldest.transport.abort()

    def _all(self) -> list[Connection]:
        return [each for each in self._state.connections if isinstance(each, Connection)]


def _silent_since(connection: Connection) -> float:
    return connection.blocked_since or connection.waiting_since or math.inf


def _room_for(wanted: int) -> int:
    """Raises the limit on open files as far as it may, and leaves some for the sandboxes' pipes."""
    used, spare = len(os.listdir("/proc/self/fd")), 128
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = min(hard, max(soft, used + spare + wanted))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(wanted, max(soft - used - spare, (soft - used) // 2))
