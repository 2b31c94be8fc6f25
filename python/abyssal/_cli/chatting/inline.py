"""Styles the Markdown within one line. What a model may have meant literally stays."""

import re

from markdown_it import MarkdownIt
from rich.text import Text

from abyssal._cli.output import printable

# Without entities, which could spell a control character, and escapes, which would spoil LaTeX.
_PARSER = MarkdownIt("zero").enable(["emphasis", "backticks", "strikethrough", "link"])
_STYLES = {"em": "italic", "strong": "bold", "s": "strike", "a": "underline"}
_OPERAND = re.compile(r"[A-Za-z0-9)\]/]")
# As in handlers[0](event), which would otherwise be a link.
_PARSER.validateLink = lambda url: url.startswith(("http://", "https://", "mailto:"))  # type: ignore[method-assign]


def styled(source: str) -> Text:
    text = Text()
    spans: list[tuple[int, bool, str]] = []  # Each one's start, if it is literal, and its address.
    for token in _PARSER.parseInline(source)[0].children or []:
        if token.nesting == 0:
            text.append(token.content, "cyan" if token.type == "code_inline" else "")
        elif token.nesting > 0:
            # As in 2*3*4, src/*a* and __init__.
            is_operator = token.markup in ("*", "**") and _OPERAND.match(text.plain[-1:])
            is_literal = bool(is_operator) or token.markup == "__"
            spans.append((len(text), is_literal, str(token.attrs.get("href", ""))))
            text.append(token.markup if is_literal else "")
        else:
            start, is_literal, address = spans.pop()
            if is_literal:
                text.append(token.markup)
                continue
            text.stylize(_STYLES[token.tag], start)
            if address and address != text.plain[start:]:
                text.append(f" ({printable(address)})", "dim")
    return text


def is_balanced(source: str) -> bool:
    """Whether nothing that follows could restyle it."""
    return not {*"*`[~"} & set(styled(source).plain)
