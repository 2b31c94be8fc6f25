"""Times `abyssal serve` over HTTP, against `abyssal bench` and against llama-server if given.

The model has DeepSeek-V2-Lite's shape and random 4-bit weights. The servers take turns for several
rounds, each from a fresh start, and each figure is a median.
"""

import argparse
import contextlib
import functools
import http.client
import json
import random
import shlex
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tokenizers

import programs
from contestants import HUGE_PAGES
from workload import SHAPE, VOCAB

CLIENTS = 8
MIXES = ((512, 128), (32, 256))  # Tokens of a request's prompt and of its reply.
PREFIX, QUESTION = 4096, 16
STREAM_TOKENS = 128
PAIRS = 7
CONTEXT = 16384
FIRST_WORD = 1000  # Lower ids are special in the peer's vocabulary.

STREAM = "one stream, tokens/s"
COLD, WARM = f"first token after {PREFIX} new, ms", f"first token after {PREFIX} seen, ms"


class Timing(NamedTuple):
    first_token: float  # Both are seconds from the request.
    last_token: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--peer", type=Path, help="a llama-server program")
    add("--peer-flags", type=shlex.split, default=[], help="more flags for it, as one string")
    add("--layers", type=int, default=8)
    add("--threads", type=int, help="by default, the physical cores")
    add("--cache", default="q8", help="our cache format")
    add("--rounds", type=int, default=3)
    return parser.parse_args()


def our_model(layers: int) -> Path:
    """With a word for each token, so that the server has text to write."""
    folder = programs.BUILD / f"{SHAPE}-{layers}-layers-q4"
    if not (folder / "tokenizer.json").exists():
        shape = ("--shape", SHAPE, "--layers", layers)
        programs.run(*programs.ABYSSAL, "convert", *shape, folder, "--weights", "q4")
        words = tokenizers.models.WordLevel({f"w{token}": token for token in range(VOCAB)}, "w0")
        tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


def complete(port: int, prompt: list[int], tokens: int) -> Timing:
    # Sampled, so that the sequences spread over the experts.
    sampling = {"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0, "seed": prompt[-1]}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True} | sampling | streaming
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        started = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise SystemExit(f"status {response.status}: {response.read().decode()}")
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    last = json.loads(events[-1][1].removeprefix(b"data: "))
    if last.get("usage", {}).get("completion_tokens") != tokens:
        raise SystemExit(f"a reply of {tokens} tokens ended with {last}")
    return Timing(events[0][0] - started, events[-1][0] - started)


def measure(port: int, seed: int) -> dict[str, float]:
    chance = random.Random(seed)

    def words(count: int) -> list[int]:
        return chance.choices(range(FIRST_WORD, VOCAB), k=count)

    complete(port, words(256), 16)  # A warm-up.
    figures = {}
    for prompt_tokens, tokens in MIXES:
        prompts = [words(prompt_tokens) for _ in range(2 * CLIENTS)]
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(functools.partial(complete, port, tokens=tokens), prompts))
        name = f"{CLIENTS} clients, {prompt_tokens} in and {tokens} out, tokens/s"
        figures[name] = len(prompts) * tokens / (time.perf_counter() - started)

    prefix = words(PREFIX)
    for name in (COLD, WARM):
        figures[name] = 1000 * complete(port, prefix + words(QUESTION), 1).first_token

    return figures | {STREAM: stream_rate(port, words(1))}


def stream_rate(port: int, prompt: list[int]) -> float:
    stream = complete(port, prompt, STREAM_TOKENS + 1)
    return STREAM_TOKENS / (stream.last_token - stream.first_token)


def shares_of_bench(port: int, flags: list[object]) -> list[float]:
    """One stream's rate over that of `abyssal bench`, in close pairs since speeds drift."""
    shares = []
    for pair in range(PAIRS):
        [run] = programs.abyssal("bench", *flags, "-p", 0, "-n", STREAM_TOKENS, "-r", 1)
        shares.append(stream_rate(port, [FIRST_WORD + pair]) / run["tokens_per_second"])
    return shares


def main() -> None:
    arguments = parse_arguments()
    ours: list[object] = [our_model(arguments.layers), "--cache", arguments.cache]
    ours += [] if arguments.threads is None else ["--threads", arguments.threads]
    threads = programs.abyssal("info", *ours)["threads"]
    commands = {"abyssal": [*programs.ABYSSAL, "serve", *ours, "--max-context", CONTEXT]}
    if arguments.peer:
        import peer_model  # Only a peer needs the gguf package.

        model = peer_model.written(programs.BUILD, arguments.layers)
        sizes = ["-t", threads, "-np", CLIENTS, "-c", (PREFIX + 256) * CLIENTS]
        commands["peer"] = [*HUGE_PAGES, arguments.peer, "-m", model, *sizes, *arguments.peer_flags]

    rounds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    shares: list[float] = []
    for number in range(arguments.rounds):
        for server, command in commands.items():
            with programs.serving(*command) as port:
                figures = measure(port, number)
                if server == "abyssal":
                    shares += shares_of_bench(port, ours)
            print(
                f"round {number + 1}, {server}:",
                *map("{:.1f}".format, figures.values()),
                file=sys.stderr,
            )
            for name, figure in figures.items():
                rounds[name][server].append(figure)

    medians = {
        name: [statistics.median(figures) for figures in by_server.values()]
        for name, by_server in rounds.items()
    }
    print(f"{'':44}", *(f"{server:>9}" for server in commands))
    for name, figures_of in medians.items():
        ratio = [f"{figures_of[0] / figure:9.2f}x" for figure in figures_of[1:]]
        print(f"{name:44}", *(f"{figure:9.1f}" for figure in figures_of), *ratio)
    print(f"a repeated prefix is {medians[COLD][0] / medians[WARM][0]:.0f} times as quick")
    quartiles = ", ".join(f"{share:.1%}" for share in statistics.quantiles(shares))
    print(f"one stream over abyssal bench, by quartile: {quartiles}")


if __name__ == "__main__":
    main()
