"""What was typed in earlier runs."""

import os
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from abyssal._cli.chatting import private_files
from abyssal._cli.output import print_warning

MOST_BYTES = 1 << 20
_ENTRY = b"\n# "  # How FileHistory begins one.


def open_history(is_kept: bool) -> History:
    if not is_kept:
        return InMemoryHistory()
    state = os.environ.get("XDG_STATE_HOME", "")
    folder = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    try:
        return _PrivateHistory(Path(folder, "abyssal", "history"))
    except OSError as error:
        print_warning(f"What you type will not be kept for the next chat: {error}")
        return InMemoryHistory()


class _PrivateHistory(FileHistory):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        private_files.create(path)
        if path.stat().st_size > MOST_BYTES:
            _, start, latest = path.read_bytes()[-MOST_BYTES // 2 :].partition(_ENTRY)
            private_files.replace(path, start + latest)
        self._earlier = list(super().load_history_strings())  # Here, where it may fail.

    def load_history_strings(self) -> Iterable[str]:
        return self._earlier

    def store_string(self, string: str) -> None:
        if len(string) > MOST_BYTES // 16:  # A pasted document would push all the rest out.
            return
        try:
            private_files.create(self._path)  # It may have been deleted.
            super().store_string(string)
        except OSError:  # A full disk must not end the chat, and the editor has the screen.
            return
