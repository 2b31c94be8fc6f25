"""Measures what drafting gains or loses, as a ratio to the same model without it.

With MODEL, the prompts go through its chat template. Without, the model is V2-Lite's shape with
random weights and a random draft layer. Drafts and tokens are drawn with the same random numbers,
so that layer is never right when the temperature is low, and nearly always when it is very high.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Literal

import abyssal
import programs
from workload import SHAPE

BUILD = Path(__file__).resolve().parents[1] / "build"
SETTINGS: tuple[int | Literal["auto"], ...] = (0, 1, 2, 3, "auto")


def decode(
    llm: abyssal.LLM, prompts: list[list[int]], tokens: int, temperature: float, seed: int
) -> tuple[float, list[abyssal.Completion]]:
    """Tokens a second after each prompt's first, for the prompts as one batch."""
    streams = [
        llm.stream(prompt, tokens, temperature, seed=seed * len(prompts) + index)
        for index, prompt in enumerate(prompts)
    ]
    for stream in streams:
        next(stream)
    started = time.perf_counter()
    count = sum(1 for stream in streams for _ in stream)
    return count / (time.perf_counter() - started), [stream.completion for stream in streams]


def compare(
    llms: list[abyssal.LLM], prompts: list[list[int]], temperature: float, tokens: int, rounds: int
) -> str:
    rates: list[list[float]] = [[] for _ in llms]
    firsts = []
    for seed in range(rounds):
        results = [decode(llm, prompts, tokens, temperature, seed) for llm in llms]
        if any(completions != results[0][1] for _, completions in results):
            raise SystemExit("drafting changed the output")
        for own, (rate, _) in zip(rates, results, strict=True):
            own.append(rate)
        firsts += [count for completion in results[1][1] for count in completion.drafts]
    accepted = sum(count.accepted for count in firsts) / max(sum(c.checked for c in firsts), 1)
    gains = (statistics.median(map(float.__truediv__, own, rates[0])) for own in rates[1:])
    plain = f"{temperature:11g} {accepted:8.0%} {statistics.median(rates[0]):8.1f}"
    return plain + "".join(f"{gain:8.2f}" for gain in gains)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", help="a folder, a hub name or demo")
    add("-p", dest="prompt", default="What is 418 + 267?")
    add("--layers", type=int, default=27, help="of the random model")
    add("--weights", default="auto")
    add("--temperature", type=float, nargs="+", default=[0.0])
    add("--batch", type=int, default=1, help="sequences that run together")
    add("--threads", type=int)
    add("-n", dest="tokens", type=int, default=96)
    add("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    model = arguments.model or programs.converted(SHAPE, arguments.layers, arguments.weights, drafts=True)
    llms = [
        abyssal.LLM(
            model,
            arguments.weights,
            threads=arguments.threads,
            draft_tokens=drafts,
            max_context=4096,
        )
        for drafts in SETTINGS
    ]
    prompts = [[5 + index] for index in range(arguments.batch)]
    if arguments.model:
        prompt = llms[0].apply_chat_template([{"role": "user", "content": arguments.prompt}])
        prompts = [prompt] * arguments.batch
    print("temperature accepted tokens/s", *(f"{drafts:>7}" for drafts in SETTINGS[1:]))
    for temperature in arguments.temperature:
        print(compare(llms, prompts, temperature, arguments.tokens, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
