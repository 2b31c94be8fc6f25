"""Runs the programs that the benchmarks measure."""

import json
import shlex
import subprocess
import sys
from typing import Any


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
    return json.loads(run(sys.executable, "-m", "abyssal", *arguments, "--json"))
