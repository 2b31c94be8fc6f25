"""Passes each line of its input to a script's `answer`, within limits of time and memory."""

import json
import resource
import runpy
import signal
import sys
from collections.abc import Callable

_MAX_MESSAGE = 300


def _reply(answer: Callable[[str], object], request: str) -> dict[str, object]:
    try:
        return {"value": answer(request)}
    except MemoryError:
        return {"error": "it needs too much memory"}
    except Exception as error:  # A template can raise whatever an expression can.
        return {"error": " ".join(str(error)[:_MAX_MESSAGE].split())}


def _serve(script: str, cpu_seconds: float, memory_bytes: int) -> None:
    answer = runpy.run_path(script)["answer"]
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit == resource.RLIM_INFINITY or hard_limit > memory_bytes:
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, hard_limit))
    for request in sys.stdin:
        # SIGPROF has no handler, so it ends the process even inside one long operation.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        print(json.dumps(_reply(answer, request)), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
