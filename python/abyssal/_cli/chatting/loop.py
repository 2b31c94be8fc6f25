"""Takes messages and commands, from a person or a pipe, until the chat ends."""

import contextlib
import signal
import sys
import termios
import tty
from collections.abc import Iterator

from abyssal._cli.chatting import commands, grammar
from abyssal._cli.chatting.session import Session
from abyssal._cli.output import print_note, print_warning
from abyssal._cli.text_input import MOST_TEXT, STANDARD_INPUT, read_lines
from abyssal._errors import Error
from abyssal._models.loading import DEMO_NAME


def run(session: Session, keeps_history: bool) -> None:
    if session.is_interactive:
        _converse(session, keeps_history)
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
    texts = typed_texts(commands.COMMANDS, keeps_history)
    with _noting_ctrl_c(session), _unechoed(), contextlib.closing(texts):
        for text in filter(str.strip, texts):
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
    """Keys that are pressed during a reply wait for the editor, and don't spoil its rows.

    They wait as they came: the terminal's own editing would cut a line at 4095 bytes.
    """
    before = termios.tcgetattr(sys.stdin)
    quiet = before.copy()
    quiet[tty.IFLAG] &= ~termios.ICRNL
    quiet[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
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
