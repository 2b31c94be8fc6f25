"""How the chat draws a reply while it is written."""

import contextlib
import io
import os
import re

import pytest

from abyssal._chat.reply import Delta
from abyssal._cli.chatting import layout, screen
from terminals import rows_of

WIDTH, HEIGHT = 30, 6
SOURCE = """# The *sea*


It is **blue**, as `red` light is soon gone: see [this](https://a.b).
- One item that needs a second row
  1. Nested
> Quoted
***
~~~python
x = "**a**"

```
~~~
| Name | Depth |
|---|--:|
| **Tonga** | 9 |
| a | b | c
"""
SHOWN = """The sea

It is blue, as red light is
soon gone: see this
(https://a.b).
• One item that needs a
  second row
  1. Nested
│ Quoted
─────────────────────────────
~~~python
x = "**a**"

```
~~~
"""


@pytest.fixture
def draw(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(screen, "size_of", lambda _: os.terminal_size((WIDTH, HEIGHT)))
    monkeypatch.setattr(screen, "_FRAME_SECONDS", 0)

    def output_for(text, step):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            drawing = screen.Screen()
            for start in range(0, len(text), step):
                drawing.show([Delta("content", text[start : start + step])])
            drawing.close()
        return output.getvalue()

    return output_for


def shown(output):
    return rows_of(output, WIDTH, HEIGHT)


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_the_rows_do_not_depend_on_the_pieces(draw, step):
    table = ["Name    Depth", "─────────────", "Tonga       9"]
    output = draw(SOURCE.removesuffix("| a | b | c\n"), step)
    assert shown(output) == [*SHOWN.splitlines(), *table]
    assert "\x1b[1mblue\x1b[0m" in output


def test_a_table_that_would_lose_a_cell_stays_text(draw):
    assert shown(draw(SOURCE, 50))[-2:] == ["| Tonga | 9 |", "| a | b | c"]


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and x**2 + y**2",
        "__init__ a_b_c",
        "f[0](x) <b>&amp;</b>",
        r"\(a \\ b\)",
        "[red]:sun:",
    ],
)
def test_what_may_be_literal_stays(draw, text):
    assert shown(draw(text, 3)) == [text]


@pytest.mark.parametrize("around", ["{}", "`{}`", "```sh\n{}\n```", "|{}|\n|-|", "[a](http://{})"])
def test_no_escape_sequence_gets_through(draw, around):
    text = "".join(shown(draw(around.format("\x1b]0;a\x07\x9b2J\r\u202e&#27;c"), 4)))
    assert "]0;a" in text or "%5D0;a" in text  # `shown` refuses any control character.


LONG = {
    "a paragraph": lambda words: " ".join(f"**{word} a**" for word in words),
    "a word": "".join,
    "a list": lambda words: "\n".join(f"- {word}" for word in words),
    "an open string": lambda words: '```python\n"""\n' + "\n".join(word * 30 for word in words),
    "a table": lambda words: "|a|\n|-|\n" + "".join(f"|{word}|\n" for word in words),
}


@pytest.mark.parametrize("kind", LONG)
def test_a_tall_reply_is_whole_and_takes_linear_work(draw, monkeypatch, kind):
    parsed, styled = [], layout.styled
    monkeypatch.setattr(layout, "styled", lambda text: parsed.append(text) or styled(text))

    def work(count):
        parsed.clear()
        text = LONG[kind]([f"w{index:03}" for index in range(count)])
        output = draw(text, len(text) // count * 2)
        rows = "".join(shown(output))
        assert re.findall(r"w\d+", rows) == re.findall(r"w\d+", text)
        assert "*" not in rows
        return len(output) + sum(map(len, parsed))

    assert work(160) < 5 * work(40)
