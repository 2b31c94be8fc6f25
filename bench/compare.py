"""Times abyssal against the machine's ceilings, and against llama.cpp or ik_llama.cpp if given.

The model has DeepSeek-V2-Lite's shape and random 4-bit weights. Speeds drift on shared machines, so
the engines and the ceilings take turns for several rounds, and each figure is a median.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

import programs
from contestants import Abyssal, Contestant, LlamaBench
from workload import SHAPE, Ceilings, Workload

BUILD = Path(__file__).resolve().parents[1] / "build"
FAIR_BYTES_GAP = 0.12  # Beyond this, decoding speed says more about formats than about engines.

Rates = dict[Workload, list[list[float]]]  # For each contestant, one rate a round.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--peer", type=Path, action="append", default=[], help="a llama-bench program; repeatable")
    add("--gguf", type=Path, help="the peers' model; by default one is written under build/")
    add("--layers", type=int, default=8)
    add("--threads", type=int, help="by default, the physical cores")
    add("--rounds", type=int, default=5)
    add("-p", dest="prefill", type=int, default=512, help="prompt tokens; 0 skips")
    add("-n", dest="decode", type=int, default=64, help="decoded tokens; 0 skips")
    add("-d", dest="depths", type=int, nargs="+", default=[0], help="tokens cached beforehand")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or max(arguments.prefill, arguments.decode) < 1:
        parser.error("there is nothing to measure")
    for path in [*arguments.peer, arguments.gguf]:
        if path is not None and not path.is_file():
            parser.error(f"{path} is not a file")
    return arguments


def find_peers(arguments: argparse.Namespace, threads: int) -> list[Contestant]:
    if not arguments.peer:
        return []
    import peer_model  # Only peers need the gguf package.

    model = arguments.gguf or BUILD / f"{SHAPE}-{arguments.layers}-layers-q4_0.gguf"
    if not model.exists():
        print(f"writing {model}", file=sys.stderr)
        peer_model.write(model, arguments.layers)
    layers, size = peer_model.measure(model)
    if layers != arguments.layers:
        raise SystemExit(f"{model} has {layers} layers, but --layers is {arguments.layers}")
    return [LlamaBench(program.absolute(), model, threads, size) for program in arguments.peer]


def measure(
    contestants: Sequence[Contestant], workloads: list[Workload], threads: int, rounds: int
) -> tuple[Ceilings, Rates]:
    ceilings = []
    rates: Rates = {workload: [[] for _ in contestants] for workload in workloads}
    for number in range(rounds):
        ceilings.append(Ceilings(**programs.abyssal("bench", "--ceilings", "--threads", threads)))
        turns = list(enumerate(contestants))
        # Reversed every other round, so that a steady drift favours nobody.
        for index, contestant in reversed(turns) if number % 2 else turns:
            for workload, rate in contestant.measure(workloads).items():
                rates[workload][index].append(rate)
                label = f"round {number + 1} of {rounds}, {contestant.name}, {workload}"
                print(f"{label}: {rate:.1f} tokens/s", file=sys.stderr)
    return Ceilings(*map(statistics.median, zip(*map(astuple, ceilings), strict=True))), rates


def print_setting(ours: Abyssal, peers: list[Contestant], ceilings: Ceilings, layers: int) -> None:
    print(f"{SHAPE}, {layers} layers, {ours.kernels}, {ours.threads} threads")
    print(
        f"ceilings: {ceilings.read_bytes_per_second / 1e9:.1f} GB/s; "
        f"{ceilings.f32_multiply_adds_per_second / 1e9:.0f} G float32 and "
        f"{ceilings.int8_multiply_adds_per_second / 1e9:.0f} G int8 multiply-adds/s"
    )
    print(f"read per token: {ours.bytes_per_token / 1e6:.0f} MB by abyssal")
    if peers:
        gap = ours.bytes_per_token / peers[0].bytes_per_token - 1
        print(f"read per token: {peers[0].bytes_per_token / 1e6:.0f} MB by peers (ours {gap:+.1%})")
        if abs(gap) > FAIR_BYTES_GAP:
            print(f"these differ by more than {FAIR_BYTES_GAP:.0%}: compare shares, not speeds")


def print_results(
    contestants: Sequence[Contestant], ceilings: Ceilings, rates: Rates, layers: int
) -> None:
    row = "{:28} {:>9} {:>17} {:>9} {:>6}".format
    for workload, results in rates.items():
        print("\n" + row(str(workload), "tokens/s", "range", "ceiling", "share"))
        for contestant, runs in zip(contestants, results, strict=True):
            if not runs:
                print(f"  {contestant.name} has no such test")
                continue
            rate, spread = statistics.median(runs), f"{min(runs):.1f} to {max(runs):.1f}"
            ceiling = ceilings.tokens_per_second(workload, layers, contestant.bytes_per_token)
            share = f"{rate / ceiling:.0%}"
            print(row(f"  {contestant.name}", f"{rate:.1f}", spread, f"{ceiling:.1f}", share))
        if len(results) > 1 and all(results):
            ours, *peers = map(statistics.median, results)
            print(f"  abyssal runs at {ours / max(peers):.2f} times the fastest peer's speed")


def main() -> None:
    arguments = parse_arguments()
    workloads = [
        workload
        for depth in arguments.depths
        for workload in (
            Workload("prefill", arguments.prefill, depth),
            Workload("decode", arguments.decode, depth),
        )
        if workload.tokens > 0
    ]
    ours = Abyssal(arguments.layers, arguments.threads)
    peers = find_peers(arguments, ours.threads)
    ceilings, rates = measure([ours, *peers], workloads, ours.threads, arguments.rounds)
    print_setting(ours, peers, ceilings, arguments.layers)
    print_results([ours, *peers], ceilings, rates, arguments.layers)


if __name__ == "__main__":
    main()
