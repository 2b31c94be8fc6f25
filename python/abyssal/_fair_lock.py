import contextlib
import threading
import weakref
from collections.abc import Iterator


class FairLock:
    """Guards calls into C++. At exit it parks daemon threads, which would abort on coming back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()
        weakref.finalize(self, _close, self._turnstile, self._lock)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            # A waiter blocks the turnstile, so that a thread which calls in a loop cannot take the
            # lock straight back.
            with self._turnstile:
                held.enter_context(self._lock)
            yield


def _close(turnstile: threading.Lock, lock: threading.Lock) -> None:
    if any(thread.daemon for thread in threading.enumerate()):
        turnstile.acquire()
        lock.acquire()
