"""The socket, and the server's life from its start to a signal."""

import asyncio
import signal
import socket
from collections.abc import Callable
from http import HTTPStatus
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from abyssal import _ranks
from abyssal._errors import Error
from abyssal._server.errors import ApiError
from abyssal._server.pump import Pump

# Longer than clients keep an idle connection, so that none sends a request into a closing one.
_IDLE_SECONDS = 75
_LAST_WRITE_SECONDS = 5
_WATCH_SECONDS = 0.05


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise Error(f"cannot listen on {host} port {port}: {cause}") from None
    # Connections inherit this. Without it, a token would wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(
    app: ASGIApp,
    listener: socket.socket,
    pump: Pump,
    drain_seconds: int,
    on_ready: Callable[[], None],
) -> None:
    """Returns after SIGTERM or SIGINT, once open requests have ended or been ended.

    It raises if a rank is lost.
    """

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if pump.ranks:
                self.watch_ranks()
            on_ready()

        def watch_ranks(self) -> None:
            if fatal := pump.fatal_error():
                pump.abandon(fatal)
                self.should_exit = True
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self.watch_ranks)

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            # mpirun sends SIGTERM when a rank dies, and SIGKILL soon after.
            if pump.ranks and sig == signal.SIGTERM and not _ranks.user_signalled.is_set():
                pump.ranks.suspect()
            super().handle_exit(sig, frame)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            error = ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "the server is shutting down")
            asyncio.get_running_loop().call_later(drain_seconds, pump.refuse_all, error)
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=drain_seconds + _LAST_WRITE_SECONDS,
    )
    # uvicorn raises the signal again when it is done, which would turn a clean end into a failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    with pump.running():
        Server(config).run([listener])
    if fatal := pump.fatal_error():
        raise Error(str(fatal))
