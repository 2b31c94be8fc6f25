"""A damaged call is repaired or returned as text, and never runs with wrong arguments."""

import itertools
import random
import re

import pytest

from abyssal._chat.json_calls import KIMI, QWEN, R1, V31
from abyssal._chat.tagged_calls import DSML_V32, GLM
from replies import SYNTAXES, calls_of, dsml, glm, kimi, parse, qwen, r1, v31


def tool(name, required, **properties):
    typed = {key: {"type": kind} for key, kind in properties.items()}
    schema = {"properties": typed, "required": required, "additionalProperties": False}
    return {"name": name, "parameters": schema}


TOOLS = [
    tool("edit", ["path"], path="string", text="string", lines="array", force="boolean"),
    tool("weather", ["city"], city="string", days="integer"),
    tool("now", []),
]
OSLO = [("weather", {"city": "Oslo"})]
THREE_DAYS = [("weather", {"city": "Oslo", "days": 3})]
TAG = re.compile(r"<[^<>]*>")


def draw_calls(chance):
    def word():
        return "".join(chance.choices("abc 深\n\\", k=chance.randint(1, 8)))

    def draw():
        edit = {"text": word(), "lines": [chance.randrange(99), word()], "force": True}
        some = dict(chance.sample(sorted(edit.items()), chance.randint(0, 3)))
        return chance.choice([("edit", {"path": word()} | some), *THREE_DAYS, ("now", {})])

    return [draw() for _ in range(chance.randint(1, 3))]


def is_among(found, calls):
    remaining = iter(calls)
    return all(call in remaining for call in found)


def cut_up(text, chance):
    cuts = [0, *sorted(chance.choices(range(len(text) + 1), k=12)), len(text)]
    return [text[begin:end] for begin, end in itertools.pairwise(cuts)]


def check(text, calls, syntax, chance, ending="finished"):
    message = parse([text], syntax, "none", ending, TOOLS)
    assert parse(cut_up(text, chance), syntax, "none", ending, TOOLS) == message, text
    found = calls_of(message)
    assert is_among(found, calls), text
    if not found:
        assert message["content"] == text
    return message


@SYNTAXES
def test_a_reply_cut_at_any_place_has_only_whole_calls(syntax, write):
    chance = random.Random(1)
    for _ in range(4):
        calls = draw_calls(chance)
        text = "Yes." + write(calls)
        counts = [
            len(calls_of(check(text[:end], calls, syntax, chance, "cut")))
            for end in range(len(text) + 1)
        ]
        assert (counts[0], counts[-1]) == (0, len(calls))


@SYNTAXES
def test_any_one_tag_may_be_lost_or_spoilt(syntax, write):
    chance, recovered = random.Random(2), 0
    for _ in range(25):
        calls = draw_calls(chance)
        text = write(calls)
        for tag in TAG.finditer(text):
            at = chance.randrange(1, len(tag[0]))
            for left in ("", tag[0][:at] + tag[0][at + 1 :], tag[0][:at] + "#" + tag[0][at:]):
                damaged = text[: tag.start()] + left + text[tag.end() :]
                message = check(damaged, calls, syntax, chance)
                recovered += calls_of(message) == calls
                assert calls_of(message) == calls or message["content"], damaged
    assert recovered > 0


@pytest.mark.parametrize(("syntax", "write"), [(R1, r1), (V31, v31), (KIMI, kimi), (QWEN, qwen)])
def test_any_one_mark_of_json_may_be_lost(syntax, write):
    chance = random.Random(3)
    for _ in range(25):
        calls = draw_calls(chance)
        text = write(calls)
        for mark in re.finditer(r'["{}\[\]]|[,:](?= )', text):
            check(text[: mark.start()] + text[mark.end() :], calls, syntax, chance)


@SYNTAXES
def test_scrambled_calls_never_depend_on_the_cuts_or_break_their_schema(syntax, write):
    chance = random.Random(4)
    for _ in range(300):
        text = write(draw_calls(chance))
        starts = (chance.randrange(len(text)) for _ in range(3))
        text = text[: chance.randrange(len(text))] + "".join(text[at : at + 150] for at in starts)
        reasoning = chance.choice(["open", "none"])
        message = parse([text], syntax, reasoning, tools=TOOLS)
        assert parse(cut_up(text, chance), syntax, reasoning, tools=TOOLS) == message
        for name, arguments in calls_of(message):
            [schema] = [each["parameters"] for each in TOOLS if each["name"] == name]
            assert set(schema["required"]) <= arguments.keys() <= schema["properties"].keys()


@SYNTAXES
@pytest.mark.parametrize(
    "call",
    [
        ("weather", {"days": 3}),
        ("weather", {"city": "Oslo", "days": "many"}),
        ("weather", {"city": "Oslo", "town": "Bergen"}),
        ("weather", {"city": "Oslo", "days": 2.5}),
        ("forecast", {"city": "Oslo"}),
    ],
)
def test_a_call_that_fits_no_tool_is_text_and_spoils_no_other(syntax, write, call):
    assert parse(write([call]), syntax, tools=TOOLS)["content"] == write([call])
    message = parse(write([*OSLO, call, *THREE_DAYS]), syntax, tools=TOOLS)
    assert calls_of(message) == OSLO + THREE_DAYS
    assert call[0] in message["content"]


@SYNTAXES
def test_a_value_takes_the_type_that_its_schema_leaves_it(syntax, write):
    message = parse(write([("weather", {"city": 12, "days": "3"})]), syntax, tools=TOOLS)
    assert calls_of(message) == [("weather", {"city": "12", "days": 3})]


@SYNTAXES
def test_types_and_required_arguments_are_found_in_unions(syntax, write):
    zip_code = {"allOf": [{"type": "string"}, {"minLength": 1}]}
    forms = [{"required": ["query"]}, {"properties": {"zip": zip_code}, "required": ["zip"]}]
    tools, calls = [{"name": "f", "parameters": {"anyOf": forms}}], [("f", {"zip": "12345"})]
    assert calls_of(parse([write(calls)], syntax, tools=tools)) == calls
    assert not calls_of(parse([write([("f", {})])], syntax, tools=tools))


INVOKE = '<｜DSML｜invoke name="weather">\n{"city": "Oslo"}\n</｜DSML｜invoke>'


@pytest.mark.parametrize(
    ("syntax", "text", "calls"),
    [
        (GLM, glm(OSLO).removesuffix("</tool_call>"), OSLO),
        (GLM, glm(OSLO * 2).replace("</tool_call><", "<"), OSLO * 2),
        (GLM, glm(OSLO).replace("><", ">\n<"), OSLO),
        (GLM, '<tool_call>weather{"city": "Oslo"}</tool_call>', OSLO),
        (DSML_V32, INVOKE, OSLO),
        (DSML_V32, '<｜DSML｜invoke name="now"/>\n' + INVOKE, [("now", {}), *OSLO]),
        (DSML_V32, dsml(THREE_DAYS).replace(' string="false"', ""), THREE_DAYS),
        (DSML_V32, dsml(OSLO).replace("</｜DSML｜invoke>", ""), OSLO),
        (
            DSML_V32,
            dsml([("edit", {"path": "a", "text": None})]),
            [("edit", {"path": "a", "text": None})],
        ),
        (KIMI, kimi(OSLO).replace("functions.weather:0", "3"), OSLO),
        (KIMI, kimi(OSLO).replace("functions.weather:0", "weather"), OSLO),
        (KIMI, kimi(OSLO).replace('"}', '",}'), OSLO),
        (V31, v31(OSLO).replace('"}', '"}}'), OSLO),
        (V31, v31(OSLO).replace('{"city": "Oslo"}', r'"{\"city\": \"Oslo\"}"'), OSLO),
        (V31, v31([("now", {})]).replace("{}", ""), [("now", {})]),
        (V31, r1(OSLO), OSLO),
        (R1, r1(OSLO).replace("Oslo", "Os\nlo"), [("weather", {"city": "Os\nlo"})]),
        (R1, r1(OSLO).replace("tool▁calls▁begin", r"tool\_calls\_begin"), OSLO),
        (R1, r1(OSLO).replace("▁begin｜><｜tool▁call▁begin", ""), OSLO),
        (QWEN, qwen(OSLO).removesuffix("</tool_call>"), OSLO),
        (QWEN, qwen(OSLO).replace("arguments", "parameters"), OSLO),
    ],
)
def test_what_is_certain_is_repaired(syntax, text, calls):
    message = parse(text, syntax, tools=TOOLS)
    assert (calls_of(message), message["content"]) == (calls, None)


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (KIMI, kimi([("now", {})]).replace("functions.now:0", "rm")),
        (KIMI, kimi(OSLO).replace('"}', '", "city": "Rome"}')),
        (V31, v31(THREE_DAYS).replace("3", "NaN")),
        (V31, v31(THREE_DAYS).replace("3", "1e999")),
        (V31, v31(OSLO).replace("Oslo", r"\ud800")),
        (V31, v31(THREE_DAYS).replace('", "days', '"}, "days')),
        (V31, v31([("edit", {"path": "a", "lines": 0})]).replace("0", "[" * 5000 + "]" * 5000)),
        (QWEN, '<tool_call>{"name": "now", "type": "CET"}</tool_call>'),
        (DSML_V32, dsml([("weather", {"city": None})])),
        (DSML_V32, '<｜DSML｜invoke name="now">\n'),
        (GLM, glm([("weather", {"city": "a</arg_value></tool_call> b"})])),
        (DSML_V32, dsml([("edit", {"path": "a", "lines": [1, 2]})]).replace("]", "")),
    ],
    ids=lambda value: str(value)[-40:] if isinstance(value, str) else "",
)
def test_what_is_in_doubt_is_text(syntax, text):
    assert parse([text], syntax, tools=TOOLS) == {"role": "assistant", "content": text}
