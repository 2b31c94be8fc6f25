"""Keeps the processes of one kind of job."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import weakref
from collections import deque
from pathlib import Path
from typing import Any

_CPU_SECONDS = 5.0
_MEMORY_BYTES = 512 << 20
_MOST_IDLE = 8


class SandboxError(Exception):
    """The job failed, or passed a limit."""


class Pool:
    """Each caller has a process to itself, so a slow job holds up no other."""

    def __init__(self, script: str) -> None:
        """`script` defines `answer(request: str)`, which takes JSON and returns a JSON value."""
        self._script = script
        self._idle: deque[_Worker] = deque(maxlen=_MOST_IDLE)

    def ask(self, request: str) -> Any:
        # Put back only after a whole exchange: an interrupted one would leave its reply behind.
        worker = self._idle_worker()
        line = worker.exchange(request) if worker else None
        if worker is None or line is None:  # It may have been killed while it was idle.
            worker = _Worker(self._script)
            if (line := worker.exchange(request)) is None:
                raise SandboxError(f"its process ended with status {worker.process.returncode}")
        self._idle.append(worker)
        reply = json.loads(line)
        if "error" in reply:
            raise SandboxError(reply["error"])
        return reply["value"]

    def _idle_worker(self) -> "_Worker | None":
        with contextlib.suppress(IndexError):
            # After a fork, the pipes of the parent's workers would mix up the processes' jobs.
            while (worker := self._idle.pop()).owner != os.getpid():
                pass
            return worker
        return None


class _Worker:
    def __init__(self, script: str) -> None:
        folder = Path(__file__).parent
        limits = str(_CPU_SECONDS), str(_MEMORY_BYTES)
        self.owner = os.getpid()
        self.process = subprocess.Popen(
            # -P keeps the script's neighbours from hiding installed modules.
            [sys.executable, "-P", folder / "worker.py", folder / script, *limits],
            bufsize=0,  # A forked child would write again what a buffer still held.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
        )
        weakref.finalize(self, _stop, self.process, self.owner)

    def exchange(self, request: str) -> bytes | None:
        """None if the process has died."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        unsent, reply = memoryview(request.encode() + b"\n"), bytearray()
        with contextlib.suppress(BrokenPipeError):  # Its exit status tells more.
            while unsent:
                unsent = unsent[self.process.stdin.write(unsent) :]
        while chunk := self.process.stdout.read(8 * io.DEFAULT_BUFFER_SIZE):
            reply += chunk
            if chunk.endswith(b"\n"):
                return bytes(reply)
        if self.process.wait() == -signal.SIGPROF:
            raise SandboxError(f"it ran for more than {_CPU_SECONDS:g} seconds")
        return None


def _stop(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner != os.getpid():
        process.returncode = 0  # So that this process neither kills it nor waits for it.
    with process:
        process.kill()
