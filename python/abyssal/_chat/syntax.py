"""What each family's way of writing tool calls offers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from abyssal._chat.arguments import Call
from abyssal._chat.grammar import Grammar
from abyssal._chat.tools import Offer, Tool

LONGEST_HEAD = 512
"""So much text decides whether a call begins: every repetition in a head is bounded."""
GAP = r"\s{0,16}"
NAME = r'(?P<name>[^\s"<>{`][^\s"<>]{0,279}?)'


@dataclass(frozen=True)
class Written:
    """The end of a reply, from its first call on."""

    text: str
    offer: Offer
    is_cut: bool
    """The model had not finished."""
    is_enforced: bool
    """A grammar held it, so its tags are what they seem."""


class Syntax(Protocol):
    @property
    def trigger(self) -> str:
        """The text that ends the content and starts the calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that a tokenizer may hold as special tokens, which decoding would drop."""

    @property
    def openers(self) -> tuple[str, ...]:
        """Every match of `head` starts with one of these."""

    @property
    def head(self) -> re.Pattern[str]:
        """The beginning of a call, with any tag before it that opens a group of calls."""

    def example(self, name: str, key: str, value: str) -> str:
        """A call with one argument, as a template writes it but for white space."""

    def read(self, written: Written, head: re.Match[str]) -> tuple[Call | None, int]:
        """The call, if its meaning is certain, and where it ends, with any tag that closes a group.

        One whose end is in doubt runs to the end of the text.
        """

    def casts_doubt(self, text: str) -> bool:
        """Whether this text after some calls suggests that it is still inside an argument."""

    def rule(self, grammar: Grammar, tools: Sequence[Tool], repeats: bool) -> str:
        """The grammar of what follows the trigger: one call of one of `tools`, or several."""


def after_closing(text: str, at: int, closing: str) -> int:
    """Passes white space and `closing`, or as much of it as the text still had room for."""
    at = after_space(text, at)
    rest = text[at : at + len(closing)]
    return after_space(text, at + len(rest)) if closing.startswith(rest) else at


def after_space(text: str, at: int) -> int:
    found = _NOT_SPACE.search(text, at)
    return found.start() if found else len(text)


_NOT_SPACE = re.compile(r"\S")
