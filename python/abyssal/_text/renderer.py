"""Renders templates in a process of their own.

Jinja's sandbox keeps a template from Python's internals, but not from looping for ever or from
filling memory, which one expression such as `9 ** (9 ** 99)` can do. The kernel can limit both.
"""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

from abyssal._errors import Error

_CPU_SECONDS = 5.0
_MEMORY_BYTES = 512 << 20


class RenderError(Exception):
    """A fault of the template, or its refusal of the conversation."""


class Renderer:
    """Starts its process when first used, and again after a template has killed it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def render(self, source: str, variables: dict[str, Any]) -> str:
        try:
            request = json.dumps([source, variables])
        except (TypeError, ValueError, RecursionError) as error:
            raise Error(f"messages and template_args must hold only JSON values: {error}") from None
        with self._lock:
            # Put back only after a whole exchange: an interrupted one would leave its reply behind.
            worker, self._worker = self._worker or _Worker(), None
            reply = json.loads(worker.exchange(request))
            self._worker = worker
        if "error" in reply:
            raise RenderError(reply["error"])
        return str(reply["text"])


class _Worker:
    def __init__(self) -> None:
        script = Path(__file__).with_name("sandbox.py")
        self._process = subprocess.Popen(
            # -P keeps the script's neighbours from hiding installed modules.
            [sys.executable, "-P", script, str(_CPU_SECONDS), str(_MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="ascii",
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
        )
        weakref.finalize(self, _stop, self._process)

    def exchange(self, request: str) -> str:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with contextlib.suppress(BrokenPipeError):  # Its exit status tells more.
            print(request, file=self._process.stdin, flush=True)
        reply: str = self._process.stdout.readline()
        if reply.endswith("\n"):
            return reply
        status = self._process.wait()
        if status == -signal.SIGPROF:
            raise RenderError(f"it ran for more than {_CPU_SECONDS:g} seconds")
        raise RenderError(f"its process ended with status {status}")


def _stop(process: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
