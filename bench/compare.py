"""Times abyssal against the machine's ceilings, and against llama.cpp or ik_llama.cpp if given.

The model has a published shape and random 4-bit weights. Speeds drift on shared machines, so the
engines and the ceilings take turns for several rounds, and each figure is a median.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import programs
from contestants import Abyssal, Contestant, open_peer
from workload import SHAPE, Workload

SHAPES = [SHAPE, "deepseek-v3", "glm-4.7-flash", "deepseek-v4-flash"]
FAIR_BYTES_GAP = 0.12  # Beyond this, decoding speed says more about formats than about engines.

Ceilings = dict[str, float]
Rates = dict[Workload, list[list[float]]]  # For each contestant, one rate a round.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--peer", type=Path, action="append", default=[], help="a llama-bench program; repeatable")
    add("--skip", metavar="NAME", help="a peer's setting that is known to lose, as results name it")
    add("--gguf", type=Path, help="the peers' model; by default one is written under build/")
    add("--same-file", metavar="TYPE", help="run the peers' file too: q4_k_m, or one such as q2_k")
    add("--shape", default=SHAPE, choices=SHAPES)
    add("--layers", type=int, default=8)
    add("--threads", type=int, help="by default, the physical cores")
    add("--rounds", type=int, default=5)
    add("-p", dest="prefill", type=int, default=512, help="prompt tokens; 0 skips")
    add("-n", dest="decode", type=int, default=64, help="decoded tokens; 0 skips")
    add("-d", dest="depths", type=int, nargs="+", default=[0], help="tokens cached beforehand")
    add("--batch", type=int, default=1, help="also decode this many sequences together")
    add("--cache", default="auto", help="our cache format")
    add("--plot", type=Path, help="an image to write")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or max(arguments.prefill, arguments.decode) < 1:
        parser.error("there is nothing to measure")
    for path in [*arguments.peer, arguments.gguf]:
        if path is not None and not path.is_file():
            parser.error(f"{path} is not a file")
    return arguments


def find_model(arguments: argparse.Namespace) -> tuple[Path, int]:
    """The GGUF file, and the bytes of it that a token reads."""
    import peer_model  # Only this needs the gguf package.

    mix = arguments.same_file or "q4_0"
    shape, mixes = arguments.shape, peer_model.FAMILIES[arguments.shape].mixes
    if mix not in mixes:
        raise SystemExit(f"--same-file must be one of {', '.join(mixes)}")
    if not arguments.gguf:
        size = peer_model.size_of(shape, arguments.layers, mix).bytes_per_token
        return peer_model.written(programs.BUILD, arguments.layers, mix, shape), size
    model = arguments.gguf
    layers, size = peer_model.measure(shape, model)
    if layers != arguments.layers:
        raise SystemExit(f"{model} has {layers} layers, but --layers is {arguments.layers}")
    return model, size


def measure(
    contestants: Sequence[Contestant], workloads: list[Workload], threads: int, rounds: int
) -> tuple[Ceilings, Rates]:
    ceilings = []
    rates: Rates = {workload: [[] for _ in contestants] for workload in workloads}
    for number in range(rounds):
        ceilings.append(programs.abyssal("bench", "--ceilings", "--threads", threads))
        turns = list(enumerate(contestants))
        # Reversed every other round, so that a steady drift favours nobody.
        for index, contestant in reversed(turns) if number % 2 else turns:
            for workload, rate in contestant.measure(workloads).items():
                rates[workload][index].append(rate)
                label = f"round {number + 1} of {rounds}, {contestant.name}, {workload}"
                print(f"{label}: {rate:.1f} tokens/s", file=sys.stderr)
    return {name: statistics.median(each[name] for each in ceilings) for name in ceilings[0]}, rates


def print_setting(ours: Abyssal, peers: list[Contestant], ceilings: Ceilings, model: str) -> None:
    print(f"{model}, {ours.kernels}, {ours.threads} threads")
    print("caches:", ", ".join(f"{each.cache} in {each.name}" for each in [ours, *peers]))
    print(
        f"ceilings: {ceilings['read_bytes_per_second'] / 1e9:.1f} GB/s; "
        f"{ceilings['f32_multiply_adds_per_second'] / 1e9:.0f} G float32 and "
        f"{ceilings['int8_multiply_adds_per_second'] / 1e9:.0f} G int8 multiply-adds/s"
    )
    print(f"read per token: {ours.bytes_per_token / 1e6:.0f} MB by abyssal")
    if peers:
        gap = ours.bytes_per_token / peers[0].bytes_per_token - 1
        print(f"read per token: {peers[0].bytes_per_token / 1e6:.0f} MB by peers (ours {gap:+.1%})")
        if abs(gap) > FAIR_BYTES_GAP:
            print(f"these differ by more than {FAIR_BYTES_GAP:.0%}, so decode is no fair contest")


def print_results(ours: Abyssal, peers: list[Contestant], rates: Rates) -> None:
    row = "{:28} {:>9} {:>17}".format
    for workload, results in rates.items():
        print("\n" + row(str(workload), "tokens/s", "range"))
        for contestant, runs in zip([ours, *peers], results, strict=True):
            if not runs:
                print(f"  {contestant.name} has no such test")
                continue
            spread = f"{min(runs):.1f} to {max(runs):.1f}"
            print(row(f"  {contestant.name}", f"{statistics.median(runs):.1f}", spread))
        share = statistics.median(ours.ceiling_shares[workload])
        print(f"  abyssal runs at {share:.0%} of the ceiling")
        if theirs := [statistics.median(runs) for runs in results[1:] if runs]:
            ratio = statistics.median(results[0]) / max(theirs)
            print(f"  abyssal runs at {ratio:.2f} times the fastest peer's speed")


def plot(contestants: Sequence[Contestant], rates: Rates, path: Path) -> None:
    import chart  # Only this needs matplotlib.

    speeds = {
        str(workload): {
            contestant.name: statistics.median(runs)
            for contestant, runs in zip(contestants, results, strict=True)
            if runs
        }
        for workload, results in rates.items()
    }
    chart.plot_speeds(speeds, path)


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
    if arguments.batch > 1 and arguments.decode > 0:
        workloads.append(Workload("decode", arguments.decode, 0, arguments.batch))
    model, size = find_model(arguments) if arguments.peer or arguments.same_file else (Path(), 0)
    random = ["--shape", arguments.shape, "--layers", arguments.layers, "--weights", "q4"]
    ours = Abyssal([model] if arguments.same_file else random, arguments.threads, arguments.cache)
    peers = [
        peer
        for program in arguments.peer
        for peer in open_peer(program.absolute(), model, ours.threads, size)
        if peer.name != arguments.skip
    ]
    ceilings, rates = measure([ours, *peers], workloads, ours.threads, arguments.rounds)
    print_setting(ours, peers, ceilings, f"{arguments.shape}, {arguments.layers} layers")
    print_results(ours, peers, rates)
    if arguments.plot:
        plot([ours, *peers], rates, arguments.plot)


if __name__ == "__main__":
    main()
