"""Draws one reply on the terminal, with its reasoning dimmed."""

import itertools
import sys
import time
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from abyssal._chat.reply import Delta
from abyssal._cli.chatting.layout import Layout
from abyssal._cli.output import size_of

_MOST_OPEN_ROWS = 5
_FRAME_SECONDS = 1 / 30  # Drawing takes time from the engine.


class Screen:
    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, force_terminal=True, highlight=False)
        self._layout = Layout(self._console)
        self._kind: str | None = None
        self._open: list[str] = []  # The cursor is at the end of the last.
        self._drawn_at = 0.0

    def show(self, deltas: Sequence[Delta]) -> None:
        self._console.size = size_of(sys.stdout)
        for kind, text, _ in deltas:
            if kind != self._kind and text.strip():
                self._begin(kind)
            self._layout.write(text)
        if time.monotonic() - self._drawn_at >= _FRAME_SECONDS:
            self._draw()

    def close(self) -> None:
        self._layout.end()
        self._draw()

    def _begin(self, kind: str) -> None:
        if self._kind is not None:
            self.close()
            self._paint([""], [])
            self._layout = Layout(self._console)
        self._kind = kind
        if kind == "reasoning":  # Not every terminal can dim.
            self._paint([self._escaped(Text("Thinking...", "italic"))], [])

    def _draw(self) -> None:
        done, rows = self._layout.take(max(min(_MOST_OPEN_ROWS, self._console.height - 1), 1))
        self._paint([*map(self._escaped, done)], [*map(self._escaped, rows)])
        self._drawn_at = time.monotonic()

    def _escaped(self, row: Text) -> str:
        row.rstrip()
        if self._kind == "reasoning":
            row.stylize("dim")
        with self._console.capture() as captured:
            self._console.print(row, end="", soft_wrap=True)
        return captured.get()

    def _paint(self, done: list[str], rows: list[str]) -> None:
        """Writes only from the first row that has changed."""
        old = "\n".join(self._open)
        new = "".join(f"{row}\n" for row in done) + "\n".join(rows)
        if new.startswith(old):
            output = new[len(old) :]
        else:
            same = itertools.takewhile(
                new.startswith, itertools.accumulate(f"{row}\n" for row in self._open[:-1])
            )
            kept = max(map(len, same), default=0)
            up = old.count("\n", kept)
            output = "\r" + (f"\x1b[{up}A" if up else "") + "\x1b[J" + new[kept:]
        self._open = rows
        sys.stdout.write(output)
        sys.stdout.flush()
