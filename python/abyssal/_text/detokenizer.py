import codecs

from abyssal._text.tokenizer import Tokenizer


class Detokenizer:
    """Turns tokens into text as they come, holding back a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_first = True

    def push(self, token: int) -> str:
        shown = self._tokenizer.shown_bytes(token, self._is_first) if self._tokenizer else None
        if shown is None:
            return ""
        self._is_first = False
        return self._utf8.decode(shown)

    def flush(self) -> str:
        """What is held at the end. A character that was cut short shows as U+FFFD."""
        return self._utf8.decode(b"", final=True)
