"""Replies in every syntax, cut into pieces in every way."""

import json
import random

import pytest

from abyssal._chat.json_calls import KIMI, R1, V31
from abyssal._chat.reply import ReplyFormat, ReplyParser, assemble
from abyssal._chat.tagged_calls import DSML, GLM
from abyssal._chat.tools import make_offer
from abyssal._text.detokenizer import Detokenizer


def r1(calls):
    written = (
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{to_json(arguments)}\n```"
        "<｜tool▁call▁end｜>"
        for name, arguments in calls
    )
    return "<｜tool▁calls▁begin｜>" + "\n".join(written) + "<｜tool▁calls▁end｜>"


def v31(calls):
    written = (
        f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{to_json(arguments)}<｜tool▁call▁end｜>"
        for name, arguments in calls
    )
    return "<｜tool▁calls▁begin｜>" + "".join(written) + "<｜tool▁calls▁end｜>"


def kimi(calls):
    written = (
        f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>"
        f"{to_json(arguments)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls)
    )
    return "<|tool_calls_section_begin|>" + "".join(written) + "<|tool_calls_section_end|>"


def dsml(calls):
    def parameter(key, value):
        is_string = to_json(isinstance(value, str))
        opening = f'<｜DSML｜parameter name="{key}" string="{is_string}">'
        return f"{opening}{bare(value)}</｜DSML｜parameter>"

    written = (
        f'<｜DSML｜invoke name="{name}">\n'
        + "\n".join(parameter(*pair) for pair in arguments.items())
        + "\n</｜DSML｜invoke>\n"
        for name, arguments in calls
    )
    return "\n\n<｜DSML｜function_calls>\n" + "".join(written) + "</｜DSML｜function_calls>"


def glm(calls):
    return "".join(
        f"<tool_call>{name}"
        + "".join(
            f"<arg_key>{k}</arg_key><arg_value>{bare(v)}</arg_value>" for k, v in arguments.items()
        )
        + "</tool_call>"
        for name, arguments in calls
    )


def to_json(value):
    return json.dumps(value, ensure_ascii=False)


def bare(value):
    return value if isinstance(value, str) else to_json(value)


SYNTAXES = pytest.mark.parametrize(
    ("syntax", "write"),
    [(R1, r1), (V31, v31), (KIMI, kimi), (DSML, dsml), (GLM, glm)],
    ids=["r1", "v3.1", "kimi", "dsml", "glm"],
)
PROPERTIES = {
    "text": {"type": "string"},
    "code": {"$ref": "#/$defs/code"},
    "note": {"type": ["string", "null"]},
    "label": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"code": {"type": "string"}}}
TOOLS = [{"name": "files.write", "parameters": SCHEMA}, {"name": "now"}]
AWKWARD = '\n <a href="x">深\\</a> </arg ``` </｜ <| 👩‍🚀\t\n'
ARGUMENTS = {"text": AWKWARD, "code": "007", "note": None, "label": "12", "count": 3}
CALLS = [("files.write", ARGUMENTS | {"more": [1.5, {"a": "<"}]}), ("now", {})]


def parse(pieces, syntax=None, reasoning="open", stops=(), parallel=True):
    """The message, from bytes that arrive as `pieces`."""
    parser = ReplyParser(ReplyFormat(reasoning, syntax, make_offer(TOOLS, None, parallel)), stops)
    detokenizer = Detokenizer(lambda ids: b"".join(pieces[i] for i in ids).decode(errors="replace"))
    deltas = [d for index in range(len(pieces)) for d in parser.push(detokenizer.push(index))]
    deltas += parser.push(detokenizer.flush(), is_last=True)
    assert parser.done
    return assemble(deltas, "id")


def bytewise(text):
    return [bytes([byte]) for byte in text.encode()]


def calls_of(message):
    functions = (call["function"] for call in message["tool_calls"])
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@SYNTAXES
def test_every_cut_gives_the_same_message(syntax, write):
    text = "a < b </th\n</think>\n\nI <will> look." + write(CALLS)
    data = text.encode()
    whole = parse([data], syntax)
    assert (whole["reasoning_content"], whole["content"]) == ("a < b </th\n", "I <will> look.")
    assert calls_of(whole) == CALLS
    assert parse(bytewise(text), syntax) == whole
    for cut in range(len(data)):
        assert parse([data[:cut], data[cut:]], syntax) == whole


@SYNTAXES
def test_a_long_value_streams_as_it_comes(syntax, write):
    calls = [("files.write", {"text": AWKWARD * 500}), ("now", {})]
    text = write(calls)
    assert len(text.encode()) > 20_000
    assert calls_of(parse(bytewise(text), syntax, "none")) == calls
    parser = ReplyParser(ReplyFormat("none", syntax, make_offer(TOOLS, None, True)))
    early = parser.push(text[: len(text) // 2])
    assert sum(len(delta.text) for delta in early) > len(text) // 2 - 200


@SYNTAXES
def test_a_reply_that_is_cut_short_leaks_no_marker(syntax, write):
    text = "Yes." + write([("files.write", {"text": "abc", "count": 3}), ("now", {})])
    whole = parse([text.encode()], syntax, "none")["tool_calls"]
    for end in range(text.index(syntax.trigger) + len(syntax.trigger), len(text)):
        message = parse([text[:end].encode()], syntax, "none")
        # GLM's second call has its own trigger, whose beginning could still be content.
        assert syntax.trigger.startswith(message["content"].removeprefix("Yes."))
        for call, full in zip(message.get("tool_calls", []), whole, strict=False):
            assert call["function"]["name"] == full["function"]["name"]
            assert full["function"]["arguments"].startswith(call["function"]["arguments"])


@SYNTAXES
def test_only_the_first_call_when_parallel_ones_are_off(syntax, write):
    assert calls_of(parse(bytewise(write(CALLS)), syntax, "none", parallel=False)) == CALLS[:1]


@SYNTAXES
def test_a_stray_quote_in_a_free_call_spoils_no_other(syntax, write):
    text = write([("files.write", {"more": ["stray"]}), ("now", {})]).replace("stray", '"')
    [_, second] = parse(bytewise(text), syntax, "none")["tool_calls"]
    assert second["function"] == {"name": "now", "arguments": "{}"}


@SYNTAXES
def test_scrambled_markers_never_depend_on_the_cuts(syntax, write):
    text, chance = write(CALLS), random.Random(1)
    for _ in range(200):
        starts = (chance.randrange(len(text)) for _ in range(5))
        scrambled = text[:90] + "".join(text[at : at + chance.randrange(90)] for at in starts)
        assert parse(bytewise(scrambled), syntax, "none") == parse(
            [scrambled.encode()], syntax, "none"
        )


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        ("open", "why</think>so", ("why", "so")),
        ("open", "<think>\nwhy</think>so", ("why", "so")),
        ("open", "why </thi", ("why </thi", "")),
        ("possible", "\n<think>why</think>\n\nso", ("why", "so")),
        ("possible", "\n<this> <think>", (None, "\n<this> <think>")),
        ("none", "<think>a</think>", (None, "<think>a</think>")),
    ],
)
def test_where_the_reasoning_is(reasoning, text, expected):
    for pieces in (bytewise(text), [text.encode()]):
        message = parse(pieces, reasoning=reasoning)
        assert (message.get("reasoning_content"), message["content"]) == expected


def test_the_stop_string_that_is_complete_first_wins():
    text = "abcd</think>aab abcd"
    for pieces in (bytewise(text), [text.encode()]):
        message = parse(pieces, stops=["abcd", "bc"])
        assert (message["reasoning_content"], message["content"]) == ("abcd", "aab a")


def test_a_run_of_invalid_bytes_is_not_held_for_ever():
    data = b"\xff" * 100 + "深".encode() * 30 + b"\xe6" * 50 + "👩".encode()
    for width in (1, 2, 3, 5):
        tokens = [data[at : at + width] for at in range(0, len(data), width)]
        longest = []

        def decode(ids, tokens=tokens, longest=longest):
            longest.append(len(ids))
            return b"".join(tokens[i] for i in ids).decode(errors="replace")

        detokenizer = Detokenizer(decode)
        text = "".join(map(detokenizer.push, range(len(tokens)))) + detokenizer.flush()
        assert text == data.decode(errors="replace")
        assert max(longest) <= 32
