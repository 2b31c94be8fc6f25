"""Reads text that arrives in pieces, with the same result wherever the pieces were cut."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")

Reading: TypeAlias = Generator[None, None, _Result]
"""A parser is a generator, which yields when it needs more text."""


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def until(self, *markers: str, into: Callable[[str], object]) -> Reading[str | None]:
        """Passes text on until one of `markers` is complete, then consumes and returns that one.

        If the text ends first, the result is None.
        """
        while True:
            text = self.unread
            found = [(at + len(each), at, each) for each in markers if (at := text.find(each)) >= 0]
            if found:
                end, start, marker = min(found)
                self.unread = text[end:]
                into(text[:start])
                return marker
            start = len(text) if self.ended else _start_of_partial(text, markers)
            self.unread = text[start:]
            into(text[:start])
            if self.ended:
                return None
            yield

    def peek(self, count: int) -> Reading[str]:
        """So many characters, or all that are left."""
        while len(self.unread) < count and not self.ended:
            yield
        return self.unread[:count]

    def is_blank(self) -> Reading[bool]:
        """Whether only white space is left."""
        while not self.unread.strip() and not self.ended:
            yield
        return not self.unread.strip()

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
