"""Times one decode step of one V3.2 layer's attention, sparse and dense, and plots it by context.

Each round also measures the arithmetic ceilings, and every figure is a median over the rounds.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

import chart
import programs

DEPTHS = [2048 << doubling for doubling in range(7)]
NEXT_N = 4
# An fp8 cache has FP8 index keys, which are multiplied in float32. A q8 cache has int8 keys.
CEILINGS = {"fp8": "f32_multiply_adds_per_second", "q8": "q8_multiply_adds_per_second"}

Figures = dict[tuple[str, str, int], float]  # By cache, name and depth.


def measure_round(cache: str) -> Figures:
    def timings(depths: list[int], next_n: int) -> list[dict[str, float]]:
        shape = ("--shape", "deepseek-v3.2", "--layers", 1, "--cache", cache)
        listed = ",".join(map(str, depths))
        return list(programs.abyssal("bench", *shape, "--attention", next_n, "-d", listed))

    figures = {}
    for depth, timing in zip(DEPTHS, timings(DEPTHS, 1), strict=True):
        sparse = timing["indexer_seconds"] + timing["sparse_seconds"]
        figures[cache, "indexer", depth] = 1e3 * timing["indexer_seconds"]
        figures[cache, "sparse", depth] = 1e3 * sparse
        figures[cache, "dense", depth] = 1e3 * timing["dense_seconds"]
        figures[cache, "gain", depth] = timing["dense_seconds"] / sparse
    [timing] = timings(DEPTHS[-1:], NEXT_N)
    rate = timing["indexer_multiply_adds"] / timing["indexer_seconds"]
    figures[cache, "rate", 0] = rate
    figures[cache, "share", 0] = rate / programs.abyssal("bench", "--ceilings")[CEILINGS[cache]]
    return figures


def plot(figures: Figures, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for cache, name, label, style in (
        ("fp8", "dense", "dense, fp8 cache", "o-"),
        ("fp8", "sparse", "sparse with indexer and top-k, fp8 cache", "s-"),
        ("q8", "sparse", "the same, q8 cache", "^--"),
    ):
        axes.loglog(DEPTHS, [figures[cache, name, depth] for depth in DEPTHS], style, label=label)
    axes.set_xticks(DEPTHS, [f"{depth // 1024}K" for depth in DEPTHS])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="context, tokens", ylabel="milliseconds a token, for one layer's attention")
    axes.grid(alpha=0.3)
    axes.legend()
    chart.save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="the image to write")
    arguments = parser.parse_args()
    rounds = defaultdict(list)
    for cache in list(CEILINGS) * max(arguments.rounds, 1):
        for key, value in measure_round(cache).items():
            rounds[key].append(value)
    figures = {key: statistics.median(values) for key, values in rounds.items()}

    for cache in CEILINGS:
        print(f"{cache} cache, in ms\n  depth  indexer   sparse    dense     gain")
        for depth in DEPTHS:
            row = (figures[cache, name, depth] for name in ("indexer", "sparse", "dense", "gain"))
            print(f"{depth:7}", *(f"{value:8.1f}" for value in row))
        rate, share = figures[cache, "rate", 0], figures[cache, "share", 0]
        print(f"next_n {NEXT_N}: {rate / 1e9:.1f} G multiply-adds/s, {share:.0%} of the ceiling\n")
    if arguments.plot:
        plot(figures, arguments.plot)


if __name__ == "__main__":
    main()
