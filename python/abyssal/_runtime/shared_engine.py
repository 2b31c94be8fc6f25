"""Lets many threads and iterators use one engine, which itself serves one caller at a time."""

from __future__ import annotations

import contextlib
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from abyssal import _core
from abyssal._errors import Error
from abyssal._runtime import torch_options
from abyssal._runtime.delivery import EventDelivery
from abyssal._runtime.fair_lock import FairLock

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_Result = TypeVar("_Result")

# A stream with so many unread tokens gives up its place to a request that someone waits for.
_UNREAD_TOKENS = 64


class SharedEngine:
    """Has no thread of its own: whoever needs an event runs a step, for every request at once."""

    def __init__(self, engine: _core.Engine) -> None:
        self.info = engine.info
        self._engine = engine
        self._lock = FairLock()
        self._handles: weakref.WeakValueDictionary[int, RequestHandle] = (
            weakref.WeakValueDictionary()
        )
        self._events = EventDelivery(engine, self._handles)
        self._constrained: weakref.WeakSet[RequestHandle] = weakref.WeakSet()
        self._cancelled: deque[int] = deque()

    def submit(
        self, request: _core.Request, may_pause: bool, is_constrained: bool
    ) -> RequestHandle:
        """`may_pause` is for a request whose reader may never come back."""

        def start() -> RequestHandle:
            handle = RequestHandle(self, self._engine.submit(request), may_pause)
            self._handles[handle.id] = handle
            if is_constrained:
                self._constrained.add(handle)
            return handle

        return self._in_turn(start)

    def cancel(self, request_id: int) -> None:
        """Takes effect before the next step.

        It takes no lock, because the garbage collector may call it on a thread that holds one.
        """
        self._cancelled.append(request_id)

    def fill(self, handle: RequestHandle) -> None:
        """Runs steps until `handle` has an event."""
        while not handle.inbox:
            self.step(handle)

    def step(self, handle: RequestHandle) -> None:
        """Runs one step, unless `handle` has an event."""
        self._in_turn(lambda: self._step_for(handle))

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        return self._in_turn(lambda: self._engine.logits(tokens))

    def draft_logits(self, tokens: list[int]) -> NDArray[np.float32]:
        return self._in_turn(lambda: self._engine.draft_logits(tokens))

    def _in_turn(self, work: Callable[[], _Result]) -> _Result:
        def tidy_and_work() -> _Result:
            while self._cancelled:
                self._engine.cancel(self._cancelled[0])
                self._cancelled.popleft()
            self._events.deliver()  # What an interrupted step left.
            return work()

        return self._lock.run(tidy_and_work)

    def _step_for(self, handle: RequestHandle) -> None:
        if handle.inbox:  # Another thread's step served it.
            return
        self._engine.resume(handle.id)
        if handle.closed or self._engine.idle:
            raise Error("the request was cancelled")
        with self._uninterrupted():
            self._events.step()
        served = self._events.deliver()
        unread = [each for each in served if each.may_pause and len(each.inbox) >= _UNREAD_TOKENS]
        if unread and not handle.inbox and self._engine.occupancy.waiting > 0:
            self._engine.pause(unread[-1].id)

    @contextlib.contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """Constraints and PyTorch devices run Python in a step, where Ctrl-C would do harm."""
        runs_python = self._constrained or self.info.device.startswith(torch_options.PREFIX)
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


class RequestHandle:
    """A submitted request. It is cancelled by `close`, or once nothing refers to it."""

    def __init__(self, engine: SharedEngine, request_id: int, may_pause: bool) -> None:
        self.id = request_id
        self.may_pause = may_pause
        self.inbox: deque[_core.Event] = deque()
        self._engine = engine
        self._cancel = weakref.finalize(self, engine.cancel, request_id)

    @property
    def closed(self) -> bool:
        return not self._cancel.alive

    def close(self) -> None:
        self._cancel()

    def wait(self) -> None:
        """Until the inbox has an event."""
        self._engine.fill(self)

    def step(self) -> None:
        self._engine.step(self)
