"""Writes the server's log to standard error. It never holds a request's text."""

import contextlib
import logging
import os
import queue
import sys
import threading
import traceback
from collections.abc import Iterator

logger = logging.getLogger("abyssal")

_MOST_LINES = 10_000
_LAST_WRITE_SECONDS = 1


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """On a thread of its own. Where nobody reads the log, lines are lost and no request waits."""
    handler = _Handler()
    handler.setFormatter(_Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.setLevel(logging.INFO)
    logging.getLogger().addHandler(handler)
    thread = threading.Thread(target=handler.write_all, name="log", daemon=True)
    thread.start()
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        handler.lines.put(None)
        thread.join(_LAST_WRITE_SECONDS)


class _Formatter(logging.Formatter):
    def formatException(self, info: "logging._SysExcInfoType") -> str:  # noqa: N802
        """Without the exception's message, which could quote a request."""
        return "".join(traceback.format_tb(info[2])) + getattr(info[0], "__name__", "")


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def emit(self, record: logging.LogRecord) -> None:
        if self.lines.qsize() < _MOST_LINES:
            self.lines.put(self.format(record))

    def write_all(self) -> None:
        while (line := self.lines.get()) is not None:
            # Not through `sys.stderr`, whose lock a blocked thread would still hold at the exit.
            with contextlib.suppress(OSError):
                os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="backslashreplace"))
