"""Refuses a prompt that is too long, at a cost that the limit bounds."""

from collections.abc import Sequence

from abyssal._errors import Error
from abyssal._text.pieces import PIECE, encode_in_pieces
from abyssal._text.tokenizer import Tokenizer

_ALWAYS_CHEAP = 1 << 19  # Characters.
_TOKENS_FROM_A_CUT = 16


class PromptTooLongError(Error):
    def __init__(self, tokens: int, limit: int, is_exact: bool = True) -> None:
        count = tokens if is_exact else f"at least {tokens}"
        # Agents know these words, and shorten their history.
        super().__init__(f"prompt is too long: {count} tokens > {limit} maximum in this context")


def check_length(tokens: Sequence[int], limit: int | None) -> None:
    if limit is not None and len(tokens) > limit:
        raise PromptTooLongError(len(tokens), limit)


def refuse_early(tokenizer: Tokenizer, texts: Sequence[str], limit: int | None) -> None:
    """Counts texts that may be far too long, and stops once they surely are."""
    if limit is None or sum(map(len, texts)) <= min(4 * limit, _ALWAYS_CHEAP) + PIECE:
        return
    count = 0
    for text in texts:
        for index, tokens in enumerate(encode_in_pieces(tokenizer, text)):
            count += len(tokens) - (_TOKENS_FROM_A_CUT if index else 0)
            if count > limit:
                raise PromptTooLongError(limit + 1, limit, is_exact=False)
