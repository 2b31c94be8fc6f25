"""Runs the `abyssal` command as a user would."""

import json
import os
import subprocess
import sys

# No test may reach the real hub unless it says so.
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def command_line(*arguments):
    return [sys.executable, "-m", "abyssal", *map(str, arguments)]


def run(*arguments, stdin="", env=OFFLINE):
    given = stdin if isinstance(stdin, bytes) else stdin.encode()
    result = subprocess.run(
        command_line(*arguments), input=given, capture_output=True, env=os.environ | env
    )
    # Decoded here, because text mode would translate a model's carriage returns.
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


def output_of(*arguments, **keywords):
    result = run(*arguments, **keywords)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def json_of(*arguments, **keywords):
    return json.loads(output_of(*arguments, "--json", **keywords))


def refusal_of(*arguments, status=1, **keywords):
    """The one line that the command fails with."""
    result = run(*arguments, **keywords)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert result.stderr.startswith("abyssal: ")
    assert result.stderr.count("\n") == 1
    return result.stderr
