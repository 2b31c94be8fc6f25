from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_HELD = 16
LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


class Detokenizer:
    """Turns tokens into text as they come, holding back a character until it is whole."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        # The tokens of the last piece: some decoders drop the space that would start a text.
        self._context: list[int] = []
        self._given = 0  # Characters of the context's text that have been returned.
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        piece = self.flush()
        if not piece.endswith(_INCOMPLETE):
            if piece:
                self._context, self._given = self._held, len(self._decode(self._held))
        elif len(self._held) < _MAX_HELD:
            return ""
        else:  # A run of invalid bytes would be decoded again at every token.
            self._context = self._held[-LONGEST_CHARACTER:]
            self._given = len(self._decode(self._context).removesuffix(_INCOMPLETE))
            piece = piece[:-1]
        self._held = []
        return piece

    def flush(self) -> str:
        """What is held at the end. A character that was cut short shows as U+FFFD."""
        return self._decode(self._context + self._held)[self._given :]
