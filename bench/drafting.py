"""Measures what drafting gains or loses, as a ratio to the same model without it.

With MODEL, the prompts go through its chat template. Without, the model has random Q4_0 weights
and a random draft layer. Drafts and tokens are drawn with the same random numbers, so that layer is
never right when the temperature is low, and nearly always when it is very high.
"""

import argparse
import itertools
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Literal

import abyssal
import mla
import peer_model
import programs
from turns import in_turns
from workload import SHAPE

SETTINGS: tuple[int | Literal["auto"], ...] = (0, 1, 2, 3, "auto")
MIX = "q4_0"
# The second has V3's shares of the bytes that a token reads, for the head, attention, experts and
# the draft layer, at a fiftieth of its size.
SHAPES = {
    SHAPE: replace(mla.SHAPES[SHAPE], drafts=True),
    "small-v3": mla.Shape(12288, 1024, 8, 256, 7168, 256, 256, 8, drafts=True),
}
LAYERS = {SHAPE: 27, "small-v3": 61}


def random_model(name: str, layers: int, weights: str) -> Path:
    file = programs.BUILD / f"{name}-{layers}-layers-{weights}-drafting.gguf"

    def write() -> list[object]:
        peer_model.write(file, peer_model.family_of(SHAPES[name]), layers + 1, MIX)
        return [file, "--weights", weights]

    folder = programs.converted(file.stem, write)
    file.unlink(missing_ok=True)
    return folder


def best_gain(shape: mla.Shape, layers: int, acceptance: float) -> float:
    """With the best count of drafts, if a step cost only its distinct bytes, for one sequence."""
    chosen = shape.experts_per_token / shape.experts

    def step_bytes(drafts: int) -> float:
        total = 0.0
        for weight in shape.weights(layers + 1, MIX):
            is_expert = "_exps." in weight.name
            if weight.name.startswith(f"blk.{layers}."):
                total += weight.bytes * drafts * (chosen if is_expert else 1)
            elif weight.name == "output.weight":
                total += weight.bytes * (1 + drafts)
            elif weight.name != "token_embd.weight":
                total += weight.bytes * (1 - (1 - chosen) ** (1 + drafts) if is_expert else 1)
        return total

    return max(
        sum(acceptance**place for place in range(1 + drafts)) * step_bytes(0) / step_bytes(drafts)
        for drafts in range(4)
    )


def decode(
    llms: list[abyssal.LLM], prompts: list[list[int]], tokens: int, temperature: float, seed: int
) -> list[tuple[float, list[abyssal.Completion]]]:
    """For each, the tokens a second after the prompts' first, which run as one batch."""
    batches = [
        [
            llm.stream(prompt, tokens, temperature, seed=seed * len(prompts) + index)
            for index, prompt in enumerate(prompts)
        ]
        for llm in llms
    ]
    seconds = in_turns([itertools.zip_longest(*streams) for streams in batches])
    completions = [[stream.completion for stream in streams] for streams in batches]
    count = sum(len(completion.token_ids) - 1 for completion in completions[0])
    return [(count / taken, own) for taken, own in zip(seconds, completions, strict=True)]


def compare(
    llms: list[abyssal.LLM], prompts: list[list[int]], temperature: float, tokens: int, rounds: int
) -> tuple[float, float, list[float]]:
    """The share of first drafts accepted, the speed without drafts, and each setting's gain."""
    rates: list[list[float]] = [[] for _ in llms]
    firsts = []
    for seed in range(rounds):
        results = decode(llms, prompts, tokens, temperature, seed)
        if any(completions != results[0][1] for _, completions in results):
            raise SystemExit("drafting changed the output")
        for own, (rate, _) in zip(rates, results, strict=True):
            own.append(rate)
        firsts += [count for completion in results[1][1] for count in completion.drafts]
    accepted = sum(count.accepted for count in firsts) / max(sum(c.checked for c in firsts), 1)
    gains = [statistics.median(map(float.__truediv__, own, rates[0])) for own in rates[1:]]
    return accepted, statistics.median(rates[0]), gains


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", help="a folder, a hub name or demo")
    add("-p", dest="prompt", default="What is 418 + 267?")
    add("--shape", choices=SHAPES, default=SHAPE, help="of the random model")
    add("--layers", type=int, help="the same; by default all")
    add("--weights", default="auto")
    add("--temperature", type=float, nargs="+", default=[0.0])
    add("--batch", type=int, default=1, help="sequences that run together")
    add("--threads", type=int)
    add("-n", dest="tokens", type=int, default=96)
    add("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    layers = arguments.layers or LAYERS[arguments.shape]
    model = arguments.model or random_model(arguments.shape, layers, arguments.weights)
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
    has_bound = not arguments.model and arguments.batch == 1 and arguments.weights == "auto"
    columns = [*SETTINGS[1:], *["bytes"] * has_bound]
    print("temperature accepted tokens/s", *(f"{column:>7}" for column in columns))
    for temperature in arguments.temperature:
        accepted, plain, gains = compare(
            llms, prompts, temperature, arguments.tokens, arguments.rounds
        )
        gains += [best_gain(SHAPES[arguments.shape], layers, accepted)] if has_bound else []
        print(
            f"{temperature:11g} {accepted:8.0%} {plain:8.1f}",
            *(f"{gain:7.2f}" for gain in gains),
            flush=True,
        )


if __name__ == "__main__":
    main()
