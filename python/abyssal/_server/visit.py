"""One request, from its headers to its last byte."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from starlette.requests import ClientDisconnect

from abyssal._runtime.completion import Completion


class Visit:
    key: int | None = None
    """The number of its API key, from 1."""
    salt = ""
    """What keeps that key's cached prompts apart."""
    status: int | None = None
    outcome: str = ""
    first_token_seconds: float | None = None
    has_body = False
    completions: Sequence[Completion] = ()

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.is_gone = False
        self._reason: Exception | None = None
        self._timeout: asyncio.Timeout | None = None

    @contextlib.asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        if self._reason is not None:
            raise self._reason
        try:
            async with asyncio.timeout(None) as self._timeout:
                yield
        except TimeoutError as error:
            raise self._reason or error from None
        finally:
            self._timeout = None

    def interrupt(self, reason: Exception) -> None:
        """The block that is `interruptible` raises `reason`, as does any later one."""
        if self._reason is None:
            self._reason = reason
            if self._timeout is not None:
                self._timeout.reschedule(0)

    def end(self) -> None:
        self._reason = None  # Its traceback leads back here, through frames that hold the body.

    def hang_up(self) -> None:
        self.is_gone = True
        self.interrupt(ClientDisconnect())

    def summary(self) -> str:
        fields: dict[str, object] = {
            "status": self.status,
            "outcome": self.outcome,
            "key": self.key,
        }
        if self.completions:
            fields |= {
                "prompt": sum(len(each.prompt_token_ids) for each in self.completions),
                "cached": sum(each.cached_tokens for each in self.completions),
                "generated": sum(len(each.token_ids) for each in self.completions),
            }
        if self.first_token_seconds is not None:
            fields["first_token"] = f"{self.first_token_seconds:.3f}s"
        fields["total"] = f"{time.monotonic() - self.started:.3f}s"
        return " ".join(
            f"{name}={value}" for name, value in fields.items() if value not in (None, "")
        )
