import dataclasses
import time
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from abyssal._cli import flags
from abyssal._cli.flags import UsageError
from abyssal._cli.output import print_json, print_note
from abyssal._cli.rank_flags import RankFlags
from abyssal._cli.replies import model_or_demo, print_reply
from abyssal._runtime.completion import Completion
from abyssal._runtime.options import Arguments
from abyssal._runtime.stream import Stream


def generate(
    model: flags.OptionalModel = None,
    *,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="The user's message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt with no template.")] = False,
    token_ids: Annotated[str | None, Option(metavar="IDS", help="A prompt such as 5,6,7.")] = None,
    template: flags.TemplateFlags,
    sampling: flags.SamplingFlags,
    logprobs: Annotated[int | None, Option(help="With --json: how many best tokens.")] = None,
    engine: Arguments,
    spread: RankFlags,
    json: flags.Json = False,
) -> None:
    """Answer one prompt.

    The prompt goes through the model's chat template, if it has one. Sampling follows the
    checkpoint's defaults unless a flag says otherwise. Without MODEL, a small demonstration model
    answers.
    """
    needs_template = template != flags.TemplateFlags()
    if (prompt is None) == (token_ids is None):
        raise UsageError("give either --prompt or --token-ids")
    if needs_template and (raw or prompt is None):
        raise UsageError(
            "--system, --reasoning-effort and --template-args don't go with --raw or --token-ids"
        )
    if logprobs is not None and not json:
        raise UsageError("--logprobs goes with --json")
    ids = [] if token_ids is None else flags.parse_integers("--token-ids", token_ids)

    engine = spread.start(engine)
    started = time.perf_counter()
    llm = flags.load(model_or_demo(model, quiet=json), engine)
    if prompt is not None and (needs_template or (not raw and llm.has_chat_template)):
        ids = template.prompt(llm, [{"role": "user", "content": prompt}]).tokens
    stream = sampling.stream(llm, ids or prompt or "", logprobs)
    ids = stream.completion.prompt_token_ids

    clock = [time.perf_counter()]  # When the prompt went in, and then each token came out.
    pieces = _timed(stream if llm.has_tokenizer else _as_ids(stream), clock)
    if json:
        for _ in pieces:
            pass
        timings = _timings(started, clock, len(ids))
        print_json(dataclasses.asdict(stream.completion) | {"timings": timings})
    else:
        print_reply(llm, ids, pieces, model)
        print_note(_summary(clock, stream.completion))


def _timed(pieces: Iterator[str], clock: list[float]) -> Iterator[str]:
    for piece in pieces:
        clock.append(time.perf_counter())
        yield piece


def _as_ids(stream: Stream) -> Iterator[str]:
    """The tokens as --token-ids takes them."""
    for index, _ in enumerate(stream):
        for token in stream.completion.token_ids[index:]:
            yield f",{token}" if index else str(token)


def _decode_rate(clock: list[float]) -> float | None:
    steps = len(clock) - 2  # The first token came from the prompt's step.
    return steps / (clock[-1] - clock[1]) if steps > 0 else None


def _timings(started: float, clock: list[float], prompt_tokens: int) -> dict[str, float | None]:
    return {
        "load_seconds": clock[0] - started,
        "prefill_seconds": clock[1] - clock[0],
        "decode_seconds": clock[-1] - clock[1],
        "prefill_tokens_per_second": prompt_tokens / (clock[1] - clock[0]),
        "decode_tokens_per_second": _decode_rate(clock),
    }


def _summary(clock: list[float], completion: Completion) -> str:
    parts = [f"{len(completion.prompt_token_ids)} prompt tokens in {clock[1] - clock[0]:.2f} s"]
    if rate := _decode_rate(clock):
        parts.append(f"{len(clock) - 1} new at {rate:.1f} tokens/s")
    if completion.drafts:
        parts.append(f"{sum(count.accepted for count in completion.drafts)} of them drafted")
    return f"[{', '.join(parts)}]"
