"""The time to a first token, beside that of reading the file: from the page cache, and cold."""

import argparse
import statistics
import time
from pathlib import Path

import abyssal
import disk
import peer_model
import programs


def seconds_to_first_token(model: Path) -> float:
    """Of the whole command, with Python's start and the tokenizer."""
    start = time.perf_counter()
    programs.run(*programs.ABYSSAL, "generate", model, "--token-ids", "5,6,7", "--max-tokens", 1)
    return time.perf_counter() - start


def seconds_to_load(model: Path) -> float:
    start = time.perf_counter()
    llm = abyssal.LLM(model)
    seconds = time.perf_counter() - start
    del llm
    return seconds


def one_round(model: Path, file: Path) -> dict[str, float]:
    disk.make_cold(file)
    busy_rate, rate = disk.read_rate_beside_work(file), disk.read_rate(file)
    # A virtual machine may be slow to get back memory that has been free for a while.
    first = file.stat().st_size / seconds_to_load(model)
    disk.make_cold(file)
    cold = file.stat().st_size / seconds_to_load(model)
    disk.seconds_to_read(file)
    reading, first_token = disk.seconds_to_read(file), seconds_to_first_token(model)
    return {
        "reading it from the page cache, s": reading,
        "loading it from there, s": seconds_to_load(model),
        "the whole command, to its first token, s": first_token,
        "that, in readings": first_token / reading,
        "the disk, GB/s": rate / 1e9,
        "the disk while the cores are busy": busy_rate / 1e9,
        "loading it cold into idle memory, GB/s": first / 1e9,
        "loading it cold again, GB/s": cold / 1e9,
        "that, of the disk's rate": cold / rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a GGUF file or a converted folder")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model = arguments.model or peer_model.written(programs.BUILD, 8, "q4_k_m")
    file = model / "model.abyssal" if model.is_dir() else model
    rounds = [one_round(model, file) for _ in range(arguments.rounds)]
    print(f"{model.name}: {file.stat().st_size / 1e9:.2f} GB, medians of {len(rounds)} rounds")
    for name in rounds[0]:
        print(f"{name:42}{statistics.median(each[name] for each in rounds):6.2f}")


if __name__ == "__main__":
    main()
