"""How a chat template treats tool calls, found by rendering a small conversation with it.

Templates for one model differ from publisher to publisher, so a model's name would not tell.
"""

import itertools
import json
from dataclasses import dataclass
from typing import Any

from abyssal._chat.json_calls import KIMI, QWEN, R1, V31, JsonCalls
from abyssal._chat.syntax import Syntax
from abyssal._chat.tagged_calls import DSML_V4, DSML_V32, DSML_V41, GLM
from abyssal._chat.tools import Tool
from abyssal._errors import Error
from abyssal._text.template import ChatTemplate

SYNTAXES: tuple[Syntax, ...] = (R1, V31, KIMI, DSML_V32, DSML_V4, DSML_V41, GLM, QWEN)

_QUESTION, _DESCRIPTION = "Probing question", "Probing description"
_KEY, _VALUE = "key", "value"
_TOOL = Tool("probe", _DESCRIPTION, {"type": "object", "properties": {_KEY: {}}}, strict=False)


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax
    parses_arguments: bool
    """It wants a call's arguments as an object, and not as the string that clients send."""
    needs_null_content: bool
    """It shows the calls only of a message without content."""
    describes_tools: bool
    needs_whole_tools: bool
    """It fails on a tool without a description or parameters."""
    numbers_each_turn: bool
    """It writes its own ids, which start from 0 in each message."""


def find_dialect(template: ChatTemplate) -> Dialect | None:
    """The first way of writing a call that comes out of `template` in a syntax that we read."""
    for needs_null_content, parses_arguments in itertools.product((False, True), repeat=2):
        messages = [{"role": "user", "content": _QUESTION}]
        messages += _round(0, needs_null_content, parses_arguments)
        messages += _round(1, needs_null_content, parses_arguments)
        try:
            prompt = template.render(messages, arguments={"tools": [_TOOL.definition()]})
        except Error:
            continue
        shown = "".join(prompt.partition(_QUESTION)[2].split())
        for syntax in SYNTAXES:
            if count := shown.count("".join(syntax.example(_TOOL.name, _KEY, _VALUE).split())):
                return Dialect(
                    syntax,
                    parses_arguments,
                    needs_null_content,
                    describes_tools=_DESCRIPTION in prompt,
                    needs_whole_tools=_needs_whole_tools(template, messages),
                    numbers_each_turn=count > 1,
                )
    return None


def _round(number: int, needs_null_content: bool, parses_arguments: bool) -> list[dict[str, Any]]:
    arguments = {_KEY: _VALUE} if parses_arguments else json.dumps({_KEY: _VALUE})
    call_id = f"functions.{_TOOL.name}:{number}"
    function = {"name": _TOOL.name, "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return [
        {"role": "assistant", "content": None if needs_null_content else "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": "result"},
    ]


def tools_passage(syntax: Syntax, definitions: list[dict[str, object]]) -> str:
    """For the system text, since DeepSeek's templates before V3.2 leave that to the caller.

    The words are those of V3.1's model card.
    """
    if not isinstance(syntax, JsonCalls):
        raise Error("the model's chat template does not show tools to the model")
    sections = [
        f"### {function['name']}\nDescription: {function.get('description', '')}\n\n"
        f"Parameters: {json.dumps(function.get('parameters', {}), ensure_ascii=False)}\n\n"
        for definition in definitions
        if isinstance(function := definition["function"], dict)
    ]
    call = syntax.write("tool_call_name", "tool_call_arguments")
    return (
        f"## Tools\nYou have access to the following tools:\n\n{''.join(sections)}"
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
        f"{syntax.trigger}{call}{{{{additional_tool_calls}}}}{syntax.closing}\n\nWhere:\n\n"
        "- `tool_call_name` must be an exact match to one of the available tools\n"
        "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters "
        "Schema\n- For multiple tool calls, chain them directly without separators or spaces\n"
    )


def _needs_whole_tools(template: ChatTemplate, messages: object) -> bool:
    bare = Tool(_TOOL.name, None, None, strict=False)
    try:
        template.render(messages, arguments={"tools": [bare.definition()]})
    except Error:
        return True
    return False
