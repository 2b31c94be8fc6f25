"""Takes a step's events to those who wait for them."""

from collections import deque
from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar

from abyssal import _core


class _HasInbox(Protocol):
    inbox: deque[_core.Event]


_Receiver = TypeVar("_Receiver", bound=_HasInbox)


class EventDelivery(Generic[_Receiver]):
    """A Ctrl-C can come after any call, so the lists change in an order that loses nothing."""

    def __init__(self, engine: _core.Engine, receivers: Mapping[int, _Receiver]) -> None:
        """`receivers` is by request id, and is the caller's to keep up."""
        self._engine = engine
        self._receivers = receivers
        self._undelivered: list[_core.Event] = []

    def step(self) -> None:
        self._engine.step_into(self._undelivered)

    def deliver(self) -> list[_Receiver]:
        """The receiver of each event, in order. A request that has none is cancelled."""
        served = []
        while self._undelivered:
            event = self._undelivered[0]
            if (receiver := self._receivers.get(event.request)) is None:
                self._engine.cancel(event.request)
                del self._undelivered[0]
            else:
                del self._undelivered[0]
                receiver.inbox.append(event)
                served.append(receiver)
        return served
