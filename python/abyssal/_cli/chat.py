import contextlib
import signal
import sys
import termios
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from abyssal._cli import flags
from abyssal._cli.chatting import commands, grammar
from abyssal._cli.chatting.session import Session
from abyssal._cli.output import print_note, print_warning, takes_escapes
from abyssal._cli.rank_flags import RankFlags
from abyssal._cli.replies import model_or_demo
from abyssal._cli.text_input import MOST_TEXT, STANDARD_INPUT, read_lines
from abyssal._errors import Error
from abyssal._models.loading import DEMO_NAME
from abyssal._runtime.options import Arguments


def chat(
    model: flags.OptionalModel = None,
    *,
    template: flags.TemplateFlags,
    markdown: Annotated[bool, Option(help="Lay replies out on a terminal.")] = True,
    history: Annotated[
        bool, Option(envvar="ABYSSAL_HISTORY", help="Keep what you type for the next chat.")
    ] = True,
    sampling: flags.SamplingFlags,
    engine: Arguments = flags.REUSING_PREFIXES,
    spread: RankFlags,
) -> None:
    """Hold a conversation.

    /help lists its commands and keys, and Ctrl-D leaves. From a pipe, each line is a message.
    """
    engine = spread.start(engine)
    llm = flags.load(model_or_demo(model), engine)
    if not llm.has_chat_template:
        raise Error(f"{model} has no chat template: use `abyssal generate` to continue a text")
    template.warn_if_unheeded(llm)
    shows_markdown = markdown and takes_escapes(sys.stdout)
    session = Session(llm, model, template, sampling, sys.stdin.isatty(), shows_markdown)
    if session.is_interactive:
        _converse(session, history)
        return
    for text in _piped_texts():
        _act(session, text)
        if session.is_over:
            return


def _act(session: Session, text: str) -> None:
    if isinstance(meant := grammar.parse(text), grammar.Order):
        commands.obey(session, meant)
    elif meant:
        session.ask(meant)


def _converse(session: Session, keeps_history: bool) -> None:
    from abyssal._cli.chatting.editor import typed_texts  # Slow to import.

    print_note(f"{session.model or DEMO_NAME}, with a context of {session.llm.max_context} tokens")
    with _noting_ctrl_c(session), _unechoed():
        for text in filter(str.strip, typed_texts(commands.COMMANDS, keeps_history)):
            session.is_interrupted = False
            try:
                _act(session, text)
            except Error as error:
                print_warning(f"Error: {error}")
            if session.is_over:
                return
            print_note("")


@contextlib.contextmanager
def _noting_ctrl_c(session: Session) -> Iterator[None]:
    """An exception could come between any two lines, and so lose the conversation."""

    def note(*_: object) -> None:
        session.is_interrupted = True

    before = signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def _unechoed() -> Iterator[None]:
    """Keys that are pressed during a reply wait for the editor, and don't spoil its rows."""
    before = termios.tcgetattr(sys.stdin)
    quiet = [*before[:3], before[3] & ~termios.ECHO, *before[4:]]
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # It has hung up.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _piped_texts() -> Iterator[str]:
    lines = read_lines(STANDARD_INPUT)
    for line in lines:
        if line.strip() != grammar.QUOTES:
            yield line
            continue
        block, size = [line], 0
        for inner in lines:
            block.append(inner)
            if (size := size + len(inner) + 1) > MOST_TEXT:
                raise Error(f"a message is longer than the limit of {MOST_TEXT:,} characters")
            if inner.rstrip() == grammar.QUOTES:
                break
        else:
            raise Error(f"standard input ends before the line that closes {grammar.QUOTES}")
        yield "\n".join(block)
