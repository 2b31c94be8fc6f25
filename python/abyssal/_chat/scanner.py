"""Reads text that arrives in pieces, with the same result wherever the pieces were cut."""

from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeAlias, TypeVar

_Result = TypeVar("_Result")

Reading: TypeAlias = Generator[None, None, _Result]
"""A parser is a generator, which yields when it needs more text."""

Kind: TypeAlias = Literal["reasoning", "content", "call", "arguments"]


class Delta(NamedTuple):
    """More of a reply. A "call" holds a tool's whole name, and its "arguments" follow as JSON."""

    kind: Kind
    text: str


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.spent = False  # The text ended before a marker that was waited for.
        self.deltas: list[Delta] = []

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.deltas.append(Delta(kind, text))

    def until(
        self, *markers: str, into: Callable[[str], object] = lambda _: None
    ) -> Reading[str | None]:
        """Passes text on until one of `markers` is complete, then consumes and returns that one.

        If the text ends first, what might have begun a marker stays unread, and the result is None.
        """
        while True:
            text = self.unread
            found = [(at + len(each), at, each) for each in markers if (at := text.find(each)) >= 0]
            if found:
                end, start, marker = min(found)
                self.unread = text[end:]
                into(text[:start])
                return marker
            start = _start_of_partial(text, markers)
            self.unread = text[start:]
            into(text[:start])
            if self.ended:
                self.spent = True
                return None
            yield

    def json_until(self, marker: str, into: Callable[[str], object]) -> Reading[str | None]:
        """As `until`, but a marker inside a JSON string is a part of that string."""
        is_inside = False
        while True:
            markers = ("\\\\", '\\"') if is_inside else (marker,)
            found = yield from self.until('"', *markers, into=into)
            if found is None or found == marker:
                return found
            into(found)
            is_inside ^= found == '"'

    def word(self, *markers: str) -> Reading[tuple[str, str | None]]:
        """The text before a marker, and the marker."""
        pieces: list[str] = []
        marker = yield from self.until(*markers, into=pieces.append)
        return "".join(pieces), marker

    def skip(self, characters: str) -> Reading[None]:
        while True:
            self.unread = self.unread.lstrip(characters)
            if self.unread or self.ended:
                return
            yield

    def accept(self, marker: str) -> Reading[bool]:
        """Consumes `marker` if only newlines come before it."""
        while True:
            text = self.unread.lstrip("\n")
            if text.startswith(marker):
                self.unread = text.removeprefix(marker)
                return True
            if self.ended or not marker.startswith(text):
                return False
            yield

    def rest(self) -> str:
        text, self.unread = self.unread, ""
        return text


class Trimmed:
    """Passes text on, but holds back `characters` at its end until something follows them."""

    def __init__(self, into: Callable[[str], object], characters: str) -> None:
        self._into = into
        self._characters = characters
        self._held = ""

    def __call__(self, text: str) -> None:
        if body := text.rstrip(self._characters):
            self._into(self._held + body)
            self._held = ""
        self._held += text[len(body) :]

    def release(self) -> None:
        self._into(self._held)
        self._held = ""


def _start_of_partial(text: str, markers: tuple[str, ...]) -> int:
    longest = max(map(len, markers), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        ending = text[start:]
        if any(marker.startswith(ending) for marker in markers):
            return start
    return len(text)
