"""Follows Markdown as it comes, to tell whether a call in it is only an example."""

import re

# Models also open a fence at the end of a line, if they name its language, and close one there.
_OPENING = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})|[^`]*(`{3,})\w+\s*$")
_BACKTICKS = re.compile(r"`+")


class Markdown:
    def __init__(self) -> None:
        self._fence = ""
        self._line: list[str] = []

    def add(self, text: str) -> None:
        *ends, rest = text.split("\n")
        for end in ends:
            self._fence = self._fence_after("".join(self._line) + end)
            self._line.clear()
        self._line.append(rest)

    @property
    def is_in_line(self) -> bool:
        return any(piece.strip() for piece in self._line)

    def quotes_a_tag(self) -> bool:
        """Whether one that came next would be in a fence, or in a span that starts with a tag."""
        line = "".join(self._line)
        self._line = [line]
        if self._fence:
            return bool(self._fence_after(line))
        opening = None
        for run in _BACKTICKS.finditer(line):
            if opening is None or opening[0] == run[0]:
                opening = None if opening else run
        if opening is None:
            return bool(self._fence_after(line))
        return line[opening.end() :].lstrip(" `")[:1] in ("", "<") or bool(self._fence_after(line))

    def _fence_after(self, line: str) -> str:
        if self._fence:
            return "" if line.rstrip().endswith(self._fence) else self._fence
        found = _OPENING.match(line)
        return found[1] or found[2] if found else ""
