"""Measures what lookup drafts gain, as a ratio to the same model without drafts.

A trained model rewrites files that are in its prompt, and writes free prose. With --shape, a random
model of that shape is made to write the very same tokens, whose rows then choose experts evenly.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import abyssal
from abyssal import _core
from abyssal._models.loading import locate_config
from abyssal._runtime.options import make_options
from abyssal._runtime.request import make_request
from turns import in_turns

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROOT = Path(__file__).resolve().parents[1]
REWRITES = {
    "bench/chart.py": "Rename the variable `figure` to `canvas`.",
    "python/abyssal/_units.py": "Rename the argument `count` to `amount`.",
    "examples/cpp/generate.cpp": "Rename the variable `engine` to `model`.",
}
PROSE = ("Tell a story about a lighthouse keeper.", "Explain why the sky is blue to a child.")


def tasks() -> Iterator[tuple[str, str, float]]:
    """Names, prompts and temperatures. Prose is sampled, since greedy prose falls into loops."""
    for file, change in REWRITES.items():
        text = (ROOT / file).read_text(encoding="utf-8")
        yield Path(file).name, f"```\n{text}```\n\n{change} Write out the whole file again.", 0.0
    for number, prompt in enumerate(PROSE, 1):
        yield f"prose {number}", prompt, 0.8


def dictate(request: _core.Request, tokens: Sequence[int], vocabulary: int) -> None:
    size, left = (vocabulary + 31) // 32 * 4, iter(tokens)
    request.max_tokens, request.ignore_eos = len(tokens), True
    request.constrain(lambda _: (1 << next(left)).to_bytes(size, sys.byteorder))


def run(engine: _core.Engine, request: _core.Request, events: list[_core.Event]) -> Iterator[None]:
    engine.submit(request)
    while not engine.idle:
        known = len(events)
        engine.step_into(events)
        yield from (None for _ in events[known:])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", default=MODEL, help="a folder or a hub name")
    add("--shape", choices=_core.shape_names())
    add("--layers", type=int, default=8, help="of the shape")
    add("--weights", default="auto", help="of the model that is timed")
    add("-n", dest="tokens", type=int, default=256)
    add("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    writer = abyssal.LLM(arguments.model, max_context=4096, draft_tokens=0)
    shape = arguments.shape and _core.Shape(arguments.shape, arguments.layers)
    source = shape or locate_config(arguments.model)
    options = {"weights": arguments.weights, "max_context": 4096, "prefix_cache": True}
    engines = [
        _core.Engine.load(source, make_options(draft_tokens=drafts, **options))
        for drafts in (0, "auto")
    ]
    print(f"{'':14} tokens  drafted  tokens/s   gain")
    for name, text, temperature in tasks():
        prompt = writer.apply_chat_template([{"role": "user", "content": text}])
        if arguments.shape:
            reply = writer.generate([prompt], arguments.tokens, temperature, seed=1)[0].token_ids
        rounds = []
        for _ in range(arguments.rounds):
            replies: list[list[_core.Event]] = [[], []]
            streams = []
            for engine, events in zip(engines, replies, strict=True):
                request = make_request(arguments.tokens, temperature, False, {"seed": 1})
                request.prompt = prompt
                if arguments.shape:
                    dictate(request, reply, engine.info.architecture.vocab_size)
                streams.append(run(engine, request, events))
            rounds.append(in_turns(streams))
            if [each.token for each in replies[0]] != [each.token for each in replies[1]]:
                raise SystemExit("drafting changed the output")
        count = len(replies[1])
        drafted = sum(event.draft_accepted for event in replies[1]) / count
        rate = (count - 1) / statistics.median(plain for plain, _ in rounds)
        gain = statistics.median(plain / drafting for plain, drafting in rounds)
        print(f"{name:14} {count:6} {drafted:8.0%} {rate:9.1f} {gain:6.2f}", flush=True)


if __name__ == "__main__":
    main()
