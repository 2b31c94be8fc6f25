from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Turns tokens into text as they come, holding back a character until it is whole."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        # The tokens of the last piece: some decoders drop the space that would start a text.
        self._context: list[int] = []
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        piece = self._held_text()
        if piece.endswith(_INCOMPLETE):
            return ""
        self._context = self._held if piece else self._context
        self._held = []
        return piece

    def flush(self) -> str:
        """What is held at the end. A character that was cut short shows as U+FFFD."""
        return self._held_text()

    def _held_text(self) -> str:
        return self._decode(self._context + self._held)[len(self._decode(self._context)) :]
