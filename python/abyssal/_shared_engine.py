"""Lets many threads and iterators use one engine, which itself serves one caller at a time."""

from __future__ import annotations

import contextlib
import signal
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from abyssal import _core, _torch_options
from abyssal._errors import Error
from abyssal._fair_lock import FairLock

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class SharedEngine:
    """Has no thread of its own: whoever needs an event runs a step, for every request at once."""

    def __init__(self, engine: _core.Engine) -> None:
        self.info = engine.info
        self._engine = engine
        self._lock = FairLock()
        self._unrouted: list[_core.Event] = []
        self._inboxes: dict[int, deque[_core.Event]] = {}
        self._cancelled: deque[int] = deque()

    def submit(self, request: _core.Request) -> Job:
        inbox: deque[_core.Event] = deque()
        with self._turn():
            request_id = self._engine.submit(request)
            self._inboxes[request_id] = inbox
            return Job(self, request_id, inbox)

    def cancel(self, request_id: int) -> None:
        """Takes effect before the next step.

        It takes no lock, because the garbage collector may call it on a thread that holds one.
        """
        self._cancelled.append(request_id)

    def fill(self, inbox: deque[_core.Event]) -> None:
        """Runs steps until `inbox` has an event."""
        while not inbox:
            with self._turn():
                if inbox:  # Another thread's step served it.
                    return
                if self._engine.idle:
                    raise Error("the request was cancelled")
                with self._uninterrupted():
                    self._engine.step_into(self._unrouted)
                self._route()

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        with self._turn():
            return self._engine.logits(tokens)

    def draft_logits(self, tokens: list[int]) -> NDArray[np.float32]:
        with self._turn():
            return self._engine.draft_logits(tokens)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock.turn():
            while self._cancelled:
                request_id = self._cancelled.popleft()
                self._engine.cancel(request_id)
                del self._inboxes[request_id]
            self._route()  # What an interrupted step left.
            yield

    @contextlib.contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """A PyTorch device runs Python within a step, where Ctrl-C would harm every request."""
        runs_python = self.info.device.startswith(_torch_options.PREFIX)
        is_main = threading.current_thread() is threading.main_thread()
        if not (runs_python and is_main and callable(signal.getsignal(signal.SIGINT))):
            yield
            return
        caught: list[int] = []
        handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            if caught:
                signal.raise_signal(signal.SIGINT)

    def _route(self) -> None:
        while self._unrouted:
            event = self._unrouted.pop(0)
            if event.request in self._inboxes:
                self._inboxes[event.request].append(event)


class Job:
    """A submitted request. It is cancelled by `close`, or once nothing refers to it."""

    def __init__(self, engine: SharedEngine, request_id: int, inbox: deque[_core.Event]) -> None:
        self._engine = engine
        self._inbox = inbox
        self._cancel = weakref.finalize(self, engine.cancel, request_id)

    @property
    def closed(self) -> bool:
        return not self._cancel.alive

    def close(self) -> None:
        self._cancel()

    def next_event(self) -> _core.Event:
        self._engine.fill(self._inbox)
        return self._inbox.popleft()
