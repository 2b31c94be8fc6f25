"""Two ranks of one thread against one rank of two, and from that a projection for DeepSeek V3."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ABYSSAL = (sys.executable, "-m", "abyssal")
MPIRUN = ("mpirun", "--allow-run-as-root", "--bind-to", "core", "-n", "2")
TCP = ("--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo")
# Runs the command, and leaves its peak memory in a file of the folder that comes first.
MEASURED = """
import os, pathlib, resource, sys
from abyssal._cli.main import main
folder = sys.argv.pop(1)
try:
    sys.exit(main())
finally:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pathlib.Path(folder, str(os.getpid())).write_text(str(1024 * peak))
"""
V3_SUM_BYTES, V3_SUMS, V3_LOGIT_BYTES = 4 * 7168, 2 * 61 + 1, 4 * 129280


def json_of(*words: object) -> Any:
    line = [*map(str, words), "--json"]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


def bench(launcher: tuple[str, ...], *flags: object) -> tuple[list[dict[str, Any]], int]:
    """The results, and the peak memory of the largest process."""
    with tempfile.TemporaryDirectory() as folder:
        results = json_of(*launcher, sys.executable, "-c", MEASURED, folder, "bench", *flags)
        return results, max(int(path.read_text()) for path in Path(folder).iterdir())


def compare(model: Path, rounds: int) -> None:
    contestants: dict[str, tuple[tuple[str, ...], tuple[object, ...]]] = {
        "one rank": ((), ("-t", 2)),
        "by width": (MPIRUN, ("-t", 1)),
        "by expert": (MPIRUN, ("-t", 1, "--expert-split", "expert")),
        "by width, TCP": ((*MPIRUN, *TCP), ("-t", 1)),
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, (launcher, flags) in contestants.items():
            (prefill, decode), peak = bench(launcher, model, "--cache", "q8", "-n", 64, *flags)
            runs[name].append([prefill["tokens_per_second"], decode["tokens_per_second"], peak])
    print("| | prefill | decode | memory of a rank |")
    for name, own in runs.items():
        pairs = list(zip(own, runs["one rank"], strict=True))
        cells = [
            f"{statistics.median(run[i] for run in own) / unit:.1f} "
            f"({statistics.median(run[i] / alone[i] for run, alone in pairs):.0%})"
            for i, unit in enumerate((1, 1, 2**20))
        ]
        print("|", " | ".join([name, *cells]), "|")


def sum_costs(program: Path, launcher: tuple[str, ...]) -> dict[int, float]:
    """Seconds, by bytes."""
    lines = subprocess.run([*launcher, program], check=True, stdout=subprocess.PIPE).stdout
    return {int(size): float(seconds) for size, seconds in map(bytes.split, lines.splitlines())}


def project(each: float, per_byte: float, options: argparse.Namespace) -> None:
    per_byte = max(per_byte, 8 / (options.link * 1e9))
    print("| nodes | weights a node | read a token | reading | collectives | tokens/s |")
    for nodes in (1, 2, 4, 8):
        flags = ("--shape", "deepseek-v3", "--weights", "q4", "--ranks", nodes)
        memory = json_of(*ABYSSAL, "info", *flags)["memory"]
        reading = memory["weights_read_per_token"] / (options.bandwidth * 1e9)
        # As in src/parallel/mpi/host_communicator.cpp.
        rounds, size = (1, V3_SUM_BYTES) if nodes <= 4 else (2, V3_SUM_BYTES // nodes)
        wire = options.latency * 1e-6 if nodes > 1 else 0
        talking = V3_SUMS * rounds * (wire + (nodes - 1) * (each + size * per_byte))
        talking += 2 * wire + (nodes - 1) * (2 * each + V3_LOGIT_BYTES / nodes * per_byte)
        print(
            f"| {nodes} | {memory['weights'] / 2**30:.0f} GiB "
            f"| {memory['weights_read_per_token'] / 1e9:.1f} GB | {1e3 * reading:.1f} ms "
            f"| {1e3 * talking:.1f} ms | {1 / (reading + talking):.0f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sums", type=Path, help="the program built from bench/mpi")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bandwidth", type=float, default=300, help="GB/s that a node reads")
    parser.add_argument("--link", type=float, default=25, help="in Gbit/s")
    parser.add_argument("--latency", type=float, default=20, help="of the wire, in microseconds")
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"

    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        shape = ("--shape", "deepseek-v2-lite", "--layers", "8", "--weights", "q4")
        subprocess.run([*ABYSSAL, "convert", *shape, model], check=True)
        compare(model, options.rounds)
    for name, launcher in (("shared memory", MPIRUN), ("TCP", (*MPIRUN, *TCP))):
        costs = sum_costs(options.sums, launcher)
        listed = ", ".join(f"{size} bytes {1e6 * each:.1f} us" for size, each in costs.items())
        print(f"A sum through {name}: {listed}.")
    each = costs[min(costs)]
    project(each, (costs[V3_SUM_BYTES] - each) / V3_SUM_BYTES, options)


if __name__ == "__main__":
    main()
