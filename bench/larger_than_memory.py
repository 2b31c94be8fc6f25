"""Experts on disk, at V4-Flash's full width: against the disk, a model that fits, and a peer.

It writes a model of 1.5 times the machine's RAM, and deletes it afterwards unless told to keep it.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import disk
import peer_model
import programs

SHAPE, MIX = "deepseek-v4-flash", "mxfp4"
FEW_LAYERS = 3
PROMPT = 4096


def file_bytes(layers: int) -> int:
    return sum(weight.bytes for weight in peer_model.FAMILIES[SHAPE].weights(layers, MIX))


def write_large_model() -> Path:
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    layers = FEW_LAYERS
    while file_bytes(layers) < 1.5 * ram:
        layers += 1
    is_there = peer_model.path_of(programs.BUILD, layers, MIX, SHAPE).exists()
    if not is_there and shutil.disk_usage(programs.BUILD).free < 1.1 * file_bytes(layers):
        raise SystemExit(f"the model needs {file_bytes(layers) / 1e9:.0f} GB of free disk")
    return peer_model.written(programs.BUILD, layers, MIX, SHAPE)


def decode_round(model: Path, tokens: int, peer: Path | None) -> dict[str, float]:
    disk.make_cold(model)
    before = disk.read_rate(model)
    # The prompt fills the cache, as the peer's first run does the page cache.
    _, ours = programs.abyssal("bench", model, "-p", 64, "-n", tokens, "-r", 1)
    rate = (before + disk.read_rate(model)) / 2
    limit = rate / ours["disk"]["missed_bytes_per_token"]
    figures = {
        "the disk, GB/s": rate / 1e9,
        "the disk while the cores are busy": disk.read_rate_beside_work(model) / 1e9,
        "hits": ours["disk"]["hit_rate"],
        "decode, tokens/s": ours["tokens_per_second"],
        "that, of what the disk allows": ours["tokens_per_second"] / limit,
    }
    if peer is None:
        return figures
    disk.make_cold(model)
    flags = ("-m", model, "-p", 0, "-n", tokens, "-r", 2, "--defer-experts", "-o", "json")
    samples = re.findall(r'"samples_ts": \[[^\]]*?([\d.]+) \]', programs.run(peer, *flags))
    theirs = float(samples[-1])
    return figures | {"the peer": theirs, "times the peer": ours["tokens_per_second"] / theirs}


def prompt_round(model: Path) -> dict[str, float]:
    """On a model that fits, so that there is a resident speed to compare with."""
    command = ("bench", model, "-p", PROMPT, "-n", 0, "-r", 1)
    [resident] = programs.abyssal(*command)
    disk.make_cold(model)
    rate = disk.read_rate(model)
    [streamed] = programs.abyssal(*command, "--memory", model.stat().st_size // 3)
    allowed = rate / streamed["disk"]["missed_bytes_per_token"]
    return {
        "prefill in RAM, tokens/s": resident["tokens_per_second"],
        "what the disk allows": allowed,
        "with memory at a third": streamed["tokens_per_second"],
        "that, of the lower": streamed["tokens_per_second"]
        / min(resident["tokens_per_second"], allowed),
    }


def serve(model: Path) -> None:
    disk.make_cold(model)
    start = time.perf_counter()
    with programs.serving(*programs.ABYSSAL, "serve", model) as port:
        ready = time.perf_counter()
        body = {"prompt": list(range(1000, 1064)), "max_tokens": 16, "ignore_eos": True}
        address = f"http://127.0.0.1:{port}/v1/completions"
        with urllib.request.urlopen(address, json.dumps(body).encode()) as response:
            usage = json.load(response)["usage"]
        print(
            f"`serve` is ready in {ready - start:.1f} s, and answers {usage['prompt_tokens']} "
            f"tokens with {usage['completion_tokens']} in {time.perf_counter() - ready:.1f} s"
        )


def report(model: Path, rounds: int, one_round: Callable[[], dict[str, float]]) -> None:
    results = [one_round() for _ in range(rounds)]
    print(f"\n{model.name}: {model.stat().st_size / 1e9:.1f} GB. The median, and each round:")
    for name in results[0]:
        values = [each[name] for each in results]
        print(f"{name:48}", *(f"{each:7.2f}" for each in (statistics.median(values), *values)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", type=Path, help="ik_llama.cpp's llama-bench, which maps the same file"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32, help="to decode in each run")
    parser.add_argument("--keep", action="store_true", help="keep the large model")
    arguments = parser.parse_args()

    small = peer_model.written(programs.BUILD, FEW_LAYERS, MIX, SHAPE)
    report(small, arguments.rounds, lambda: prompt_round(small))
    large = write_large_model()
    try:
        report(
            large, arguments.rounds, lambda: decode_round(large, arguments.tokens, arguments.peer)
        )
        serve(large)
    finally:
        if not arguments.keep:
            large.unlink()


if __name__ == "__main__":
    main()
