"""Encodes a long text piece by piece. Encoding it whole takes over 100 bytes for each character."""

import re
from collections.abc import Iterator

from abyssal._text.tokenizer import Tokenizer

PIECE = 1 << 14  # Characters.
_BETWEEN_WORDS = re.compile(r"(?<=\w) \w")


def encode_in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """A cut comes before the space between two words, where a token ends anyway.

    Where there is none, the tokens beside the cut may differ from those of the whole text.
    """
    start = 0
    while start < len(text):
        found = _BETWEEN_WORDS.search(text, start + PIECE, start + 2 * PIECE)
        end = found.start() if found else start + 2 * PIECE
        yield tokenizer.encode(text[start:end])
        start = end
