"""Divides the end of a reply into tool calls and text.

A call can't be taken back once a client has it, so it is read only when the reply is whole.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from abyssal._chat.arguments import Call
from abyssal._chat.markdown import Markdown
from abyssal._chat.syntax import Syntax, Written


class Piece(NamedTuple):
    text: str
    call: Call | None = None


def divide(written: Written, syntax: Syntax) -> list[Piece]:
    """The pieces' texts make up the whole, which starts with a head of `syntax`."""
    text, at, pieces, prose = written.text, 0, [], Markdown()
    while at < len(text):
        head = syntax.head.search(text, at)
        if head and head.start() == at:
            call, end = syntax.read(written, head)
        else:
            call, end = None, head.start() if head else len(text)
            prose.add(text[at:end])
            if prose.quotes_a_tag():
                end = len(text)
            if not written.is_enforced and syntax.casts_doubt(text[at:end]):
                return [Piece(text)]
        pieces.append(Piece(text[at:end], call))
        at = end
    return pieces


def line_goes_on(pieces: Sequence[Piece]) -> bool:
    """Whether prose follows the first calls on their own line, as it does a quotation."""
    for earlier, later in itertools.pairwise(pieces):
        if earlier.call and later.call is None:
            gap = earlier.text[len(earlier.text.rstrip()) :]
            return "\n" not in gap and not later.text.startswith("<")
    return False
