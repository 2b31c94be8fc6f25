"""The socket, and the server's life from its start to a signal."""

import asyncio
import contextlib
import ctypes
import signal
import socket
import time
from collections.abc import Callable, Generator
from http import HTTPStatus

import uvicorn
from starlette.types import ASGIApp

from abyssal._errors import Error
from abyssal._runtime import process_group
from abyssal._server.connections import IDLE_SECONDS, Connections
from abyssal._server.errors import ApiError
from abyssal._server.service import Service

_BACKLOG = 2048
_TCP_NOTSENT_LOWAT = 25  # Linux's. Conda's Python has no name for it.
_LAST_WRITE_SECONDS = 2
_WATCH_SECONDS = 0.05
_TRIM_SECONDS = 5
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise Error(f"cannot listen on {host} port {port}: {cause}") from None
    # Connections inherit this. Without it, a token would wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Or the kernel would take megabytes, and a slow reader would long look like a stalled one.
    with contextlib.suppress(OSError):  # Some containers' kernels lack it.
        listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 64 << 10)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _return_freed_memory() -> None:
    """glibc would keep, for each thread, as much as its largest request has ever taken."""
    while trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        await asyncio.sleep(_TRIM_SECONDS)
        await asyncio.to_thread(trim, 0)


class Server(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        service: Service,
        drain_seconds: int,
        on_ready: Callable[[], None],
    ) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        super().__init__(config)
        self._listener = listener
        self._service = service
        self._drain_seconds = drain_seconds
        self._on_ready = on_ready
        self._connections = Connections(config, self.server_state, service.admission.places)

    def run_until_signal(self) -> None:
        """Returns after SIGTERM or SIGINT, once open requests have ended or been ended.

        It raises if a rank is lost.
        """
        engine_thread = self._service.engine_thread
        for number in _SIGNALS:
            signal.signal(number, self.handle_exit)
        try:
            with engine_thread.running():
                self.run([])
        finally:
            for number in _SIGNALS:  # Python would restore the defaults, and end with a failure.
                signal.signal(number, signal.SIG_IGN)
        if engine_thread.ranks and (failure := engine_thread.ranks.failure):
            raise Error(failure)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # They are ours from before the loop starts until after it ends.

    def handle_exit(self, sig: int, frame: object) -> None:
        # mpirun sends SIGTERM when a rank dies, and SIGKILL soon after.
        ranks = self._service.engine_thread.ranks
        if ranks and sig == signal.SIGTERM and not process_group.user_signalled.is_set():
            ranks.suspect()
        if self.should_exit and sig == signal.SIGINT:
            self._drain_seconds = 0
        self.should_exit = True

    async def main_loop(self) -> None:
        accepting = asyncio.create_task(self._connections.accept(self._listener))
        self._chores = [
            asyncio.create_task(self._connections.sweep()),
            asyncio.create_task(self._end_requests_in_time()),
            asyncio.create_task(_return_freed_memory()),
        ]
        self._on_ready()
        await super().main_loop()
        accepting.cancel()
        await asyncio.wait([accepting])
        self._listener.close()

    async def _end_requests_in_time(self) -> None:
        ranks, serving_at = self._service.engine_thread.ranks, time.monotonic()
        while not (failure := ranks and ranks.failure):
            if not self.should_exit:
                serving_at = time.monotonic()
            elif time.monotonic() >= serving_at + self._drain_seconds:
                break
            await asyncio.sleep(_WATCH_SECONDS)
        self.should_exit = True
        message = failure or "the server is shutting down"
        self._service.close(ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message))
        await asyncio.sleep(_LAST_WRITE_SECONDS)
        self._connections.abort_all()
