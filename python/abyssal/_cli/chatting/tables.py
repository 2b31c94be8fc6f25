"""Lays out a Markdown table."""

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from abyssal._cli.chatting.inline import styled

_RULE = re.compile(r":?-+:?")
_LEAST_COLUMN = 7  # With its margins.


def table_rows(lines: Sequence[str], console: Console, width: int) -> list[Text] | None:
    """None if it is no table, or if some of it would be lost."""
    if len(lines) < 2:
        return None
    headings, rules, *rows = map(_cells, lines)
    is_table = len(rules) == len(headings) and all(map(_RULE.fullmatch, rules))
    if not is_table or any(len(row) > len(rules) for row in rows):
        return None
    if len(rules) * _LEAST_COLUMN > width:
        return None
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    for heading, rule in zip(headings, rules, strict=True):
        table.add_column(styled(heading), justify=_alignment(rule), overflow="fold")
    for row in rows:
        table.add_row(*map(styled, row))
    drawn = console.render_lines(table, console.options.update(width=width), pad=False)
    return [Text.assemble(*((each.text, each.style or "") for each in row)) for row in drawn]


def _cells(line: str) -> list[str]:
    inner = line.strip().removeprefix("|").removesuffix("|")
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]


def _alignment(rule: str) -> JustifyMethod:
    return "left" if not rule.endswith(":") else "center" if rule.startswith(":") else "right"
