"""Colours a block of code, a line at a time."""

from rich.syntax import Syntax
from rich.text import Text

# It has only the terminal's own darker colours, which suit either background.
_THEME = Syntax.get_theme("ansi_light")
_MOST_CONTEXT = 2000  # Characters.


class Code:
    def __init__(self, language: str) -> None:
        self._lexer = Syntax("", language).lexer if language else None
        self._context = ""  # The lines since a string or a comment began that is still open.

    def coloured(self, line: str, is_whole: bool) -> Text:
        if self._lexer is None or len(line) > _MOST_CONTEXT:
            return Text(line)
        source = f"{self._context}{line}\n"
        tokens = list(self._lexer.get_tokens(source))
        text = Text.assemble(*((part, _THEME.get_style_for_token(kind)) for kind, part in tokens))
        if text.plain != source:  # Some lexers tidy their input.
            return Text(line)
        start = len(self._context)
        if is_whole:
            is_open = {"String", "Multiline"} & set(tokens[-1][0])
            self._context = source if is_open and len(source) <= _MOST_CONTEXT else ""
        return text[start : start + len(line)]
