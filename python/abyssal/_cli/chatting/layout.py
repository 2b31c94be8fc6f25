"""Turns Markdown into a terminal's rows while it is written.

A row that has scrolled away can't be changed, and laying a whole reply out for each token would
take quadratic time. So a line is laid out by itself, and only its last few rows stay open.
"""

import re
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from abyssal._cli.chatting.code import Code
from abyssal._cli.chatting.inline import is_balanced, styled
from abyssal._cli.chatting.tables import table_rows
from abyssal._cli.output import printable

_FENCE = re.compile(r" *(`{3,}(?!.*`)|~{3,}) *([\w+#-]*)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_START = re.compile(
    r"(?P<indent> *)(?P<quotes>(?:> ?){0,8})"
    r"(?:(?P<inner> *)(?:(?P<bullet>[-*+])|(?P<number>\d{1,9}[.)])) +)?"
)
_HEADING = re.compile(r"#{1,6} +")
_MOST_OPEN = 2000  # Characters, since some take no room.
_CUTS_TRIED = 12


@dataclass(frozen=True)
class _Line:
    """What is left to lay out of one line of the source."""

    first: Text
    """What the first row begins with."""
    margin: Text
    """And the others."""
    body: Text
    style: str = "none"

    def with_margins(self, rows: list[Text]) -> list[Text]:
        return [(self.margin if index else self.first) + row for index, row in enumerate(rows)]


class Layout:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._done: list[Text] = []
        self._source = ""  # Of the open line.
        self._begun: _Line | None = None  # Its earlier part, if some rows of that are done.
        self._fence = ""
        self._code: Code | None = None
        self._table: list[str] = []
        self._has_rows = self._owes_gap = False

    def write(self, text: str) -> None:
        *ended, rest = text.split("\n")
        for part in ended:
            self._source += part
            self._end_line()
        self._source += rest

    def end(self) -> None:
        if self._source or self._begun:
            self._end_line()
        self._end_table()

    def take(self, most_open: int) -> tuple[list[Text], list[Text]]:
        """The rows that have become final, and at most `most_open` after them that may change."""
        if self._is_in_table():
            tail = [*self._table[-most_open:], _visible(self._source[-_MOST_OPEN:])]
            rows = [Text(line, "dim") for line in tail if line]
            for row in rows:
                row.truncate(self._width, overflow="ellipsis")
            rows = self._gap() + rows
        else:
            if self._source.strip():
                self._end_table()
            while len(rows := self._open_rows()) > most_open or len(self._source) > _MOST_OPEN:
                if not self._source:
                    break
                self._settle()
        done, self._done = self._done, []
        return done, rows[-most_open:]

    @property
    def _width(self) -> int:
        # One is kept spare, since terminals disagree on the width of some characters.
        return max(self._console.width - 1, 8)

    def _is_in_table(self) -> bool:
        if self._code or self._begun:
            return False
        return self._source.lstrip()[:1] == "|" or bool(self._table and not self._source.strip())

    def _gap(self) -> list[Text]:
        return [Text()] if self._owes_gap else []

    def _open_rows(self) -> list[Text]:
        if not self._source.strip() and not self._begun:
            return []
        return self._gap() + self._rows(self._line(_visible(self._source), is_whole=False))

    def _finish(self, rows: list[Text]) -> None:
        self._done += self._gap() + rows
        self._has_rows, self._owes_gap = True, False

    def _end_line(self) -> None:
        source, self._source = _visible(self._source), ""
        if not (self._code or self._begun) and source.lstrip()[:1] == "|":
            self._table.append(source)
            return
        self._end_table()
        if self._begun:
            self._finish(self._rows(self._line(source, is_whole=True)))
            self._begun = None
        elif self._is_fence(source):
            self._finish([Text(source, "dim")])
        elif self._code:  # Unbroken, so that it can be copied.
            self._finish([self._code.coloured(source, is_whole=True)])
        elif _RULE.fullmatch(source):
            self._finish([Text("─" * self._width, "dim")])
        elif source.strip():
            self._finish(self._rows(self._line(source, is_whole=True)))
        else:
            self._owes_gap = self._has_rows

    def _is_fence(self, source: str) -> bool:
        """It also opens or closes the block."""
        if not (parts := _FENCE.match(source)):
            return False
        if self._code is None:
            self._fence, self._code = parts[1], Code(parts[2])
        elif source.strip() == parts[1] and parts[1].startswith(self._fence):
            self._code = None
        else:
            return False
        return True

    def _end_table(self) -> None:
        lines, self._table = self._table, []
        if rows := table_rows(lines, self._console, self._width):
            self._finish(rows)
            return
        for line in lines:
            self._finish(self._rows(self._line(line, is_whole=True)))

    def _settle(self) -> None:
        """Makes the open line's rows final but for the last, cutting where no style is open."""
        source = self._source
        spaces = [found.start() for found in re.finditer(r"(?<=\S) ", source)][::-1]
        later = [cut for cut in spaces if 2 * cut >= len(source)]
        balanced = (cut for cut in later[:_CUTS_TRIED] if is_balanced(source[:cut]))
        cut = next(balanced, later[0] if later else len(source))
        line = self._line(_visible(source[:cut]), is_whole=False)
        *rows, last = self._wrapped(line)
        if len(last) > _MOST_OPEN // 2:
            rows, last = [*rows, last], Text()
        self._source = source[cut:]
        self._finish(line.with_margins(rows))
        self._begun = _Line(line.margin if rows else line.first, line.margin, last, line.style)

    def _line(self, source: str, is_whole: bool) -> _Line:
        if begun := self._begun:
            more = Text(source) if self._code else styled(source)
            more.stylize(begun.style)
            return _Line(begun.first, begun.margin, begun.body + more, begun.style)
        if self._code:
            return _Line(Text(), Text(), self._code.coloured(source, is_whole))
        if _FENCE.match(source):
            return _Line(Text(), Text(), Text(source))
        parts = _START.match(source)
        assert parts is not None
        margin = Text.assemble(parts["indent"], ("│ " * parts["quotes"].count(">"), "dim"))
        margin.append(parts["inner"] or "")
        margin.truncate(self._width // 3)
        marker = "• " if parts["bullet"] else f"{parts['number']} " if parts["number"] else ""
        # Further in, it is a comment in code.
        heading = _HEADING.match(source, parts.end()) if len(parts["indent"]) < 4 else None
        body = styled(source[(heading or parts).end() :])
        style = "bold" if heading else "none"
        body.stylize(style)
        return _Line(margin + marker, margin + " " * len(marker), body, style)

    def _wrapped(self, line: _Line) -> list[Text]:
        width = max(self._width - line.margin.cell_len, 2)
        return list(line.body.wrap(self._console, width, overflow="fold"))

    def _rows(self, line: _Line) -> list[Text]:
        return line.with_margins(self._wrapped(line))


def _visible(source: str) -> str:
    return printable(source.removesuffix("\r")).expandtabs(4)
