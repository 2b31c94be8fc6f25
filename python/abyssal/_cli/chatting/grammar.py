"""Tells a typed message from a command, and when it has ended."""

import re
from typing import NamedTuple

QUOTES = '"""'
# One word, so that a path or a comment in C is a message.
_COMMAND = re.compile(r"/([A-Za-z]+|\?)(?:[ \t]+(.*))?", re.DOTALL)


class Order(NamedTuple):
    command: str
    argument: str


def is_open(typed: str) -> bool:
    """Whether it has begun a quotation that goes on. Python's docstrings may be inside."""
    text = typed.strip()
    if not text.startswith(QUOTES):
        return False
    is_block = text.startswith(QUOTES + "\n")
    return text.count(QUOTES) % 2 == 1 or (is_block and not text.endswith(QUOTES))


def parse(typed: str) -> Order | str:
    text = typed.strip()
    if len(text) >= 2 * len(QUOTES) and text.startswith(QUOTES) and text.endswith(QUOTES):
        return text.removeprefix(QUOTES).removesuffix(QUOTES).lstrip("\n").rstrip()
    if parts := _COMMAND.fullmatch(text):
        return Order(parts[1].lower(), parts[2] or "")
    if text.startswith("/") and _COMMAND.fullmatch(text[1:]):
        return text[1:]
    # The first of several lines may be indented code.
    return typed.lstrip("\n").rstrip() if "\n" in text else text
