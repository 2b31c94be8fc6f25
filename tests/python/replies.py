"""Writes calls in every syntax, and reads replies that come in pieces."""

import json

import pytest

from abyssal._chat.json_calls import KIMI, QWEN, R1, V31
from abyssal._chat.reply import ReplyFormat, ReplyParser, assemble
from abyssal._chat.tagged_calls import DSML_V4, DSML_V32, DSML_V41, GLM
from abyssal._chat.tools import make_offer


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


def dsml(calls, block="function_calls", tag="｜DSML｜"):
    def parameter(key, value):
        is_string = to_json(isinstance(value, str))
        opening = f'<{tag}parameter name="{key}" string="{is_string}">'
        return f"{opening}{bare(value)}</{tag}parameter>"

    written = (
        f'<{tag}invoke name="{name}">\n'
        + "\n".join(parameter(*pair) for pair in arguments.items())
        + f"\n</{tag}invoke>\n"
        for name, arguments in calls
    )
    return f"\n\n<｜DSML｜{block}>\n" + "".join(written) + f"</｜DSML｜{block}>"


def dsml_v4(calls):
    return dsml(calls, "tool_calls")


def dsml_v41(calls):
    return dsml(calls, " calls", "｜DSML｜ ")


def glm(calls):
    return "".join(
        f"<tool_call>{name}"
        + "".join(
            f"<arg_key>{k}</arg_key><arg_value>{bare(v)}</arg_value>" for k, v in arguments.items()
        )
        + "</tool_call>"
        for name, arguments in calls
    )


def qwen(calls):
    written = (to_json({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)


def to_json(value):
    return json.dumps(value, ensure_ascii=False)


def bare(value):
    return value if isinstance(value, str) else to_json(value)


SYNTAXES = pytest.mark.parametrize(
    ("syntax", "write"),
    [
        (R1, r1),
        (V31, v31),
        (KIMI, kimi),
        (DSML_V32, dsml),
        (DSML_V4, dsml_v4),
        (DSML_V41, dsml_v41),
        (GLM, glm),
        (QWEN, qwen),
    ],
    ids=["r1", "v3.1", "kimi", "v3.2", "v4", "v4.1", "glm", "qwen"],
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


def parse(pieces, syntax=None, reasoning="none", ending="finished", tools=TOOLS, **keywords):
    """The message. A string as `pieces` comes a character at a time."""
    offer = make_offer(tools, keywords.get("choice"), keywords.get("parallel", True))
    parser = ReplyParser(ReplyFormat(reasoning, syntax, offer), keywords.get("stops", ()))
    for piece in pieces:
        parser.push(piece)
    parser.push("", ending)
    assert parser.done
    return assemble(parser.deltas, "id")


def calls_of(message):
    functions = (call["function"] for call in message.get("tool_calls", []))
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
