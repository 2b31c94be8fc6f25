"""Starts several ranks."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commands
import golden
import rank_program

PATIENCE = 600  # In seconds. Only a failing test waits this long.
ENVIRONMENT = commands.OFFLINE | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
MPIRUN = ("mpirun", "--oversubscribe", "--bind-to", "none")
EXACT = {"weights": "f32", "cache": "f32"}


def mpirun(count, *flags):
    return [*MPIRUN, *flags, "-n", str(count)]


def mpirun_each(*lines, flags=()):
    """A rank for each command line."""
    ranks = [word for line in lines for word in (":", "-n", "1", *line)]
    return [*MPIRUN, *flags, *ranks[1:]]


def run(line, stdin=""):
    return subprocess.run(
        line,
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | ENVIRONMENT,
        timeout=PATIENCE,
    )


def call(method, *arguments, **keywords):
    return method, arguments, keywords


def golden_calls(name):
    """The logits of the golden sequence, and its greedy end."""
    tokens = golden.load(name).tokens
    prompt = tokens[: -golden.GENERATED]
    return [call("logits", tokens), call("generate", [prompt], golden.GENERATED, ignore_eos=True)]


def results_of(launcher, cases, **options):
    """`cases` maps names to the arguments of `rank_program.run_case`. All run in one job."""
    cases = {name: (folder, own | options, calls) for name, (folder, own, calls) in cases.items()}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "cases")
        path.write_bytes(pickle.dumps(cases))
        process = run([*launcher, sys.executable, rank_program.__file__, path])
        assert process.returncode == 0, process.stderr
        return pickle.loads(path.with_suffix(".results").read_bytes())


def complaints(stderr):
    """Our own lines, without the launcher's."""
    return [line for line in stderr.splitlines() if line.startswith("abyssal: ")]


def process_of_rank(rank, marker):
    """The process id of a rank that has `marker` as an argument or as its TMPDIR."""
    variables = {f"{name}={rank}".encode() for name in ("OMPI_COMM_WORLD_RANK", "RANK")}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            text = (folder / "cmdline").read_bytes() + (folder / "environ").read_bytes()
            words = set(text.split(b"\0"))
            if words & {marker.encode(), f"TMPDIR={marker}".encode()} and words & variables:
                return int(folder.name)
        except OSError:
            continue
    return None


def wait_until_gone(marker):
    deadline = time.monotonic() + PATIENCE
    while any(process_of_rank(rank, marker) for rank in range(4)):
        assert time.monotonic() < deadline, "a rank has outlived its job"
        time.sleep(0.05)
