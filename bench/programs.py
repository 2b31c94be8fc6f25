"""Runs the programs that the benchmarks measure."""

import json
import shlex
import subprocess
import sys
from typing import Any


def run(*arguments: object, hint: str = "") -> str:
    """Returns the standard output. The standard error and `hint` are shown only after a failure."""
    command = [str(argument) for argument in arguments]
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SystemExit(f"cannot run {command[0]}: {error.strerror}") from error
    if process.returncode != 0:
        failure = f"{shlex.join(command)} ended with status {process.returncode}"
        raise SystemExit("\n".join([failure, *process.stderr.splitlines()[-10:], hint]).strip())
    return process.stdout


def abyssal(*arguments: object) -> Any:
    """The JSON that one of our commands prints."""
    return json.loads(run(sys.executable, "-m", "abyssal", *arguments, "--json"))
