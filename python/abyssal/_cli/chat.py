import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from abyssal._chat.reply import ReplyFormat, ReplyParser, assemble
from abyssal._cli import flags
from abyssal._cli.output import print_error, print_note
from abyssal._cli.rank_flags import RankFlags
from abyssal._cli.replies import model_or_demo, print_reply
from abyssal._errors import Error
from abyssal._runtime.completion import Completion
from abyssal._runtime.llm import LLM, prompter_of
from abyssal._runtime.options import Arguments


def chat(
    model: flags.OptionalModel = None,
    *,
    template: flags.TemplateFlags,
    sampling: flags.SamplingFlags,
    engine: Arguments = flags.REUSING_PREFIXES,
    spread: RankFlags,
) -> None:
    """Hold a conversation.

    Each line is a message. /clear starts afresh, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.
    """
    engine = spread.start(engine)
    llm = flags.load(model_or_demo(model), engine)
    if not llm.has_chat_template:
        raise Error(f"{model} has no chat template: use `abyssal generate` to continue a text")
    print_note("/clear starts afresh, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.")

    interactive = sys.stdin.isatty()
    turns: list[dict[str, Any]] = []
    for line in _typed_lines() if interactive else _piped_lines():
        if line == "/exit":
            return
        if line == "/clear":
            turns.clear()
            continue
        if not line:
            continue

        question = {"role": "user", "content": line}
        try:
            prompt = template.prompt(llm, [*turns, question])
            stream = sampling.stream(llm, prompt.tokens)
        except Error as error:
            if not interactive:
                raise
            print_error(str(error))
            continue
        try:
            print_reply(llm, stream.completion.prompt_token_ids, stream, model)
        except KeyboardInterrupt:
            if not interactive:
                raise
            stream.close()
        reply = stream.completion
        if len(reply.prompt_token_ids) + len(reply.token_ids) >= llm.max_context:
            print_note("The context is full: /clear starts afresh.")
        turns += [question, _message(llm, reply, prompt.format or ReplyFormat())]


def _message(llm: LLM, reply: Completion, format: ReplyFormat) -> dict[str, Any]:
    """With its reasoning apart, so that a thought that was cut off is not taken for an answer."""
    is_finished = not prompter_of(llm).stop_ids.isdisjoint(reply.token_ids[-1:])
    parser = ReplyParser(format)
    parser.push(reply.text, "finished" if is_finished else "cut")
    return assemble(parser.deltas, "")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` editing and history.
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ").strip()
    print()


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        # Bytes that are not UTF-8 become surrogates, which the tokenizer's check then names.
        yield line.decode("utf-8-sig", "surrogateescape").strip()
