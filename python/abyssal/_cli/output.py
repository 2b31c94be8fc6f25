"""Writes to the terminal. What a model says, and what its files hold, is untrusted."""

import json
import math
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

# Every control character but tab and newline, and those that reorder a line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text`, with whatever could command a terminal spelled out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def print_stream(pieces: Iterable[str]) -> None:
    """Prints each piece as it comes. A file or a pipe gets the text unchanged."""
    is_terminal = sys.stdout.isatty()
    try:
        for piece in pieces:
            print(printable(piece) if is_terminal else piece, end="", flush=True)
    finally:
        print(flush=True)


def print_error(message: str) -> None:
    print(f"abyssal: {printable(' '.join(message.splitlines()))}", file=sys.stderr)


def print_warning(message: str) -> None:
    """Says what a script's author should know too."""
    print(_wrapped(printable(message), sys.stderr), file=sys.stderr)


def print_note(message: str) -> None:
    """Says something to a person who watches, and nothing to a script."""
    if sys.stderr.isatty():
        text = _wrapped(printable(message), sys.stderr)
        is_dimmed = takes_escapes(sys.stderr) and not os.environ.get("NO_COLOR")
        print(f"\x1b[2m{text}\x1b[0m" if is_dimmed else text, file=sys.stderr)


def takes_escapes(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")


def size_of(terminal: TextIO) -> os.terminal_size:
    size = os.get_terminal_size(terminal.fileno())
    return size if all(size) else os.terminal_size((80, 24))  # A serial line has none.


def print_json(value: object) -> None:
    print(json.dumps(_finite(value)), flush=True)


def print_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    for name, fact in facts.items():
        print(_wrapped(f"{name:{width}}  {printable(fact)}", sys.stdout, width + 2), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> None:
    """The first `labels` columns are words, and the rest numbers."""
    from rich import box, console, table, text

    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        grid.add_column(heading, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(text.Text(printable(str(cell))) for cell in row))
    console.Console().print(grid)


def fields_of(struct: object) -> dict[str, Any]:
    """The fields of a C++ struct, by name."""
    members = vars(type(struct)).items()
    return {name: getattr(struct, name) for name, kind in members if isinstance(kind, property)}


def _wrapped(text: str, stream: TextIO, indent: int = 0) -> str:
    """On a terminal, between words."""
    if not stream.isatty():
        return text
    width = size_of(stream).columns
    margin = " " * (indent if 2 * indent <= width else 2)
    return textwrap.fill(
        text, width, subsequent_indent=margin, break_long_words=False, break_on_hyphens=False
    )


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    match value:
        case float() if not math.isfinite(value):
            return None
        case dict():
            return {key: _finite(item) for key, item in value.items()}
        case list() | tuple():
            return [_finite(item) for item in value]
    return value
