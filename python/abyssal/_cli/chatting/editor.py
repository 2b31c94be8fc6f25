"""Reads what a person types."""

import contextlib
import sys
from collections.abc import Collection, Generator, Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import Output, create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.shortcuts import CompleteStyle

from abyssal._cli.chatting import grammar
from abyssal._cli.chatting.history import open_history
from abyssal._cli.output import print_note, printable

_HINT = "Send a message (/? for help)"


def typed_texts(commands: Collection[str], keeps_history: bool) -> Generator[str, None, None]:
    """Until Ctrl-D."""
    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # Only menus need it, and some terminals never answer.
    with create_app_session(output=output), _unmarking_pastes_at_exit(output):
        session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation=lambda _, __, wraps: "  " if wraps else ". ",
            placeholder=lambda: [] if is_searching() else [("fg:ansibrightblack", _HINT)],
            history=open_history(keeps_history),
            key_bindings=_keys(),
            completer=_Completer(commands),
            complete_style=CompleteStyle.READLINE_LIKE,
            reserve_space_for_menu=0,
            enable_suspend=True,
        )
        while True:
            try:
                text = session.prompt(handle_sigint=False)
            except KeyboardInterrupt:
                if not session.default_buffer.text:
                    print_note("Ctrl-D or /bye leaves.")
            except EOFError:
                return
            else:
                # Or each line that is pasted during the reply would be a message of its own.
                output.enable_bracketed_paste()
                output.flush()
                yield text


@contextlib.contextmanager
def _unmarking_pastes_at_exit(output: Output) -> Iterator[None]:
    try:
        yield
    finally:
        output.disable_bracketed_paste()
        output.flush()


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send_if_ended(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if grammar.is_open(buffer.text):
            buffer.insert_text("\n")
        elif buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def begin_a_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _Completer(Completer):
    def __init__(self, commands: Collection[str]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        command, space, argument = document.text_before_cursor.partition(" ")
        if command.startswith("/") and not space:
            names = (name for name in self._commands if name.startswith(command[1:]))
            return [Completion(f"/{name}", -len(command)) for name in names]
        if command not in ("/save", "/load"):
            return []
        paths = PathCompleter(expanduser=True, file_filter=lambda name: name == printable(name))
        return paths.get_completions(Document(argument), event)
