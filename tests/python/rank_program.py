"""What every rank runs in the tests: the cases in one file, with rank 0's results to another."""

import contextlib
import pickle
import sys
from pathlib import Path

import abyssal
import engines


def run_case(folder, options, calls):
    """The results of the calls, where a refusal stands as its message."""
    if "room" in options:  # For `memory`, beyond what this rank has already.
        options = options | {"memory": engines.resident_bytes() + options["room"]}
        del options["room"]
    llm = engines.load(folder, **options)
    results = []
    for method, arguments, keywords in calls:
        try:
            if method == "misses":
                results.append(llm._engine._engine.expert_reads.misses)
            elif method in ("available", "disk_tables"):
                results.append(getattr(llm._engine.info.memory, method))
            else:
                results.append(getattr(llm, method)(*arguments, **keywords))
        except abyssal.Error as error:
            results.append(str(error))
    return results


if __name__ == "__main__":
    path = Path(sys.argv[1])
    outcomes = {}
    for name, case in pickle.loads(path.read_bytes()).items():
        with contextlib.suppress(SystemExit):  # How a case ends on the other ranks.
            outcomes[name] = run_case(*case)
    if outcomes:
        path.with_suffix(".results").write_bytes(pickle.dumps(outcomes))
