"""Runs the programs that the benchmarks measure."""

import contextlib
import http.client
import json
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

BUILD = Path(__file__).resolve().parents[1] / "build"
ABYSSAL = (sys.executable, "-m", "abyssal")


def run(*arguments: object, hint: str = "", with_log: bool = False) -> str:
    """Returns the standard output, and `with_log` the standard error. A failure shows `hint`."""
    command = [str(argument) for argument in arguments]
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SystemExit(f"cannot run {command[0]}: {error.strerror}") from error
    if process.returncode != 0:
        failure = f"{shlex.join(command)} ended with status {process.returncode}"
        raise SystemExit("\n".join([failure, *process.stderr.splitlines()[-10:], hint]).strip())
    return process.stdout + (process.stderr if with_log else "")


def abyssal(*arguments: object) -> Any:
    """The JSON that one of our commands prints."""
    return json.loads(run(*ABYSSAL, *arguments, "--json"))


@contextlib.contextmanager
def serving(*arguments: object) -> Iterator[int]:
    """Starts a server that takes --port and has /health, and gives its port once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*map(str, arguments), "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None and not _is_healthy(port):
                time.sleep(0.2)
            if process.poll() is None:
                yield port
        finally:
            status = process.poll()
            process.terminate()
            if status is not None:
                log.seek(0)
                failure = f"{shlex.join(command)} ended with status {status}"
                raise SystemExit("\n".join([failure, *log.read().splitlines()[-10:]]))


def _is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
        except OSError:
            return False


def converted(name: str, source: Callable[[], Sequence[object]]) -> Path:
    """A folder under BUILD, which engines share. If it is new, `source` gives `convert`'s flags."""
    folder = BUILD / name
    if not (folder / "model.abyssal").exists():
        print(f"writing {folder}", file=sys.stderr)
        run(sys.executable, "-m", "abyssal", "convert", *source(), folder)
    return folder
