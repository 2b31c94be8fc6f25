import dataclasses
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from abyssal._cli import flags, launcher
from abyssal._cli.flags import UsageError
from abyssal._cli.output import print_json, print_note, print_warning
from abyssal._cli.rank_flags import RankFlags
from abyssal._cli.replies import Reply, model_or_demo, print_reply
from abyssal._cli.text_input import STANDARD_INPUT, added_input, read_text
from abyssal._errors import Error
from abyssal._runtime import process_group
from abyssal._runtime.options import Arguments

_LIKE_A_PATH = re.compile(r"(~|\.{0,2})/.*|.*\.gguf|\S*")


def generate(
    model: flags.OptionalModel = None,
    words: Annotated[
        list[str] | None, Argument(metavar="PROMPT", help="The user's message.")
    ] = None,
    *,
    prompt: Annotated[
        str | None, Option("--prompt", "-p", help="The same. - is standard input.")
    ] = None,
    files: Annotated[
        list[str] | None,
        Option("--file", "-f", metavar="FILE", help="Text to put before it. May be repeated."),
    ] = None,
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

    Piped text comes first, then the files, then PROMPT. They go through the model's chat template,
    if it has one. Sampling follows the checkpoint's defaults unless a flag says otherwise. Without
    MODEL, a small demonstration model answers.
    """
    if words and prompt is not None:
        raise UsageError(f"{words[0]!r} is a second prompt: put all of it in quotes")
    if words:
        prompt = " ".join(words)
    elif prompt is None and token_ids is None and model and _is_a_sentence(model):
        model, prompt = None, model
    needs_template = template != flags.TemplateFlags()
    if token_ids is not None and (prompt is not None or files):
        raise UsageError("give either a prompt or --token-ids")
    if needs_template and (raw or token_ids is not None):
        raise UsageError(
            "--system, --think, --reasoning-effort and --template-args "
            "don't go with --raw or --token-ids"
        )
    if logprobs is not None and not json:
        raise UsageError("--logprobs goes with --json")
    ids = [] if token_ids is None else flags.parse_integers("--token-ids", token_ids)

    engine = spread.start(engine)
    text = ""
    if ids:
        added_input(may_add=False)
    elif not process_group.is_follower():
        # Another's launcher, such as mpirun, gives a pipe whatever its own input is.
        text = _gather(prompt, files or [], engine.ranks is None or launcher.is_launched())
    started = time.perf_counter()
    llm = flags.load(model_or_demo(model, quiet=json), engine)
    if not ids and (needs_template or (not raw and llm.has_chat_template)):
        ids = template.prompt(llm, [flags.user_message(text)]).tokens
        template.warn_if_unheeded(llm)
    reply = Reply(llm, sampling.stream(llm, ids or text, logprobs))

    pieces = reply.pieces() if llm.has_tokenizer else _as_ids(reply)
    if json:
        for _ in pieces:
            pass
        print_json(dataclasses.asdict(reply.completion) | {"timings": _timings(started, reply)})
        return
    print_reply(llm, reply.completion.prompt_token_ids, pieces, model)
    if why := reply.why_cut(sampling):
        print_warning(why)
    print_note(_summary(reply))


def _is_a_sentence(argument: str) -> bool:
    return not (_LIKE_A_PATH.fullmatch(argument) or os.path.exists(argument))


def _gather(prompt: str | None, files: list[str], may_add_input: bool) -> str:
    if prompt is None and not files:
        if sys.stdin.isatty() or not (text := _read(STANDARD_INPUT)).strip():
            raise UsageError("there is no prompt: give MODEL PROMPT, -p PROMPT, -f FILE or a pipe")
        return text
    sources = [*files, prompt] if prompt == STANDARD_INPUT else files
    if sources.count(STANDARD_INPUT) > 1:
        raise UsageError("standard input can be read only once")
    parts = [] if STANDARD_INPUT in sources else [added_input(may_add_input).removesuffix("\n")]
    for source in sources:
        parts.append(_read(source))
        if not parts[-1].strip():
            raise Error(f"{'standard input' if source == STANDARD_INPUT else source} is empty")
    typed = [] if prompt is None or prompt == STANDARD_INPUT else [prompt]
    return "\n\n".join([*filter(str.strip, parts), *typed])


def _read(source: str) -> str:
    return read_text(source).removesuffix("\n")


def _as_ids(reply: Reply) -> Iterator[str]:
    """The tokens as --token-ids takes them."""
    tokens, shown = reply.completion.token_ids, 0
    for _ in reply.pieces():
        yield ("," if shown else "") + ",".join(map(str, tokens[shown:]))
        shown = len(tokens)


def _timings(started: float, reply: Reply) -> dict[str, float | None]:
    return {
        "load_seconds": reply.started - started,
        "prefill_seconds": reply.prefill_seconds,
        "decode_seconds": reply.decode_seconds,
        "prefill_tokens_per_second": len(reply.completion.prompt_token_ids) / reply.prefill_seconds,
        "decode_tokens_per_second": reply.decode_rate,
    }


def _summary(reply: Reply) -> str:
    completion = reply.completion
    parts = [f"{len(completion.prompt_token_ids)} prompt tokens in {reply.prefill_seconds:.2f} s"]
    if rate := reply.decode_rate:
        parts.append(f"{len(completion.token_ids)} new at {rate:.1f} tokens/s")
    if completion.drafts:
        parts.append(f"{sum(count.accepted for count in completion.drafts)} of them drafted")
    return f"[{', '.join(parts)}]"
