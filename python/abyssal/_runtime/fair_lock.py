import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


class FairLock:
    """Guards calls into C++. At exit it parks daemon threads, which would abort on coming back."""

    def __init__(self) -> None:
        self._locks = _Locks()
        weakref.finalize(self, self._locks.close)

    def run(self, work: Callable[[], _Result]) -> _Result:
        # Only a plain `with` on a lock is safe from a Ctrl-C at any instant. A waiter blocks the
        # turnstile, so that a thread which calls in a loop cannot take the lock straight back.
        locks = self._locks
        with locks.turnstile, locks.lock:
            pass
        with locks.lock:
            return work()


class _Locks:
    def __init__(self) -> None:
        self.renew()
        _all.add(self)

    def renew(self) -> None:
        self.turnstile, self.lock = threading.Lock(), threading.RLock()

    def close(self) -> None:
        _all.discard(self)
        if any(thread.daemon for thread in threading.enumerate()):
            self.turnstile.acquire()
            self.lock.acquire()


_all: set[_Locks] = set()
_forking = threading.local()


def _wait_for_all() -> None:
    """A child must not get an engine that another thread is halfway through changing."""
    _forking.held = []
    for locks in sorted(_all.copy(), key=id):
        with locks.turnstile:
            locks.lock.acquire()
            _forking.held.append(locks)


def _release_all() -> None:
    for locks in _forking.held:
        locks.lock.release()


def _renew_all() -> None:
    for locks in _all:
        locks.renew()


os.register_at_fork(before=_wait_for_all, after_in_parent=_release_all, after_in_child=_renew_all)
