"""Writes what DeepSeek's formats from V3.2 on have in common: texts, tools, replies and calls.

A `name` says where a value came from, for an error's message.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from abyssal._arguments import items, text, wrong
from abyssal._errors import Error
from abyssal._text.tags import END_THINK, EOS, MARKUP, THINK

Message = Mapping[str, Any]


@dataclass(frozen=True)
class Elements:
    """The names in the tags of calls, each with the markup token before it."""

    calls: str
    invoke: str = f"{MARKUP}invoke"
    parameter: str = f"{MARKUP}parameter"


def content_of(name: str, message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    pieces = []
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise wrong(f"each part of the content of {name}", 'of type "text"', part)
        pieces.append(text(f"the text of a part of {name}", part.get("text")))
    return "".join(pieces)


def schemas_of(name: str, tools: object) -> str:
    """A line for each tool."""
    listed = [] if tools is None else items(name, tools, "a list of functions")
    functions = (_function(f"{name}[{at}]", tool) for at, tool in enumerate(listed))
    return "".join(json_of(name, function) + "\n" for function in functions)


def reply_of(name: str, message: Message, reasons: bool, elements: Elements) -> str:
    """What follows the tag that opens the reasoning, if it `reasons`, or else that closes it."""
    reply = content_of(name, message)
    reasoning, closing = message.get("reasoning_content", message.get("reasoning")), END_THINK
    if reasoning is None and reply.startswith(THINK) and END_THINK not in reply:
        reasoning, closing, reply = reply, "", ""  # It is unfinished, and may be continued.
    elif reasoning is None:  # A reply may come back whole, as the model wrote it.
        reasoning, _, reply = reply.rpartition(END_THINK)
    if reasons:
        reply = text(f"the reasoning of {name}", reasoning).removeprefix(THINK) + closing + reply
    if calls := message.get("tool_calls"):
        listed = items(f"the tool_calls of {name}", calls, "a list of calls")
        written = "".join(_invocation(f"a tool call of {name}", call, elements) for call in listed)
        reply += f"\n\n<{elements.calls}>\n{written}</{elements.calls}>"
    return reply + EOS


def json_of(name: str, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"{name} must hold only JSON values: {error}") from None


def _invocation(name: str, call: object, elements: Elements) -> str:
    function = _function(name, call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise Error(f"the arguments of {name} are not JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise wrong(f"the arguments of {name}", "a JSON object", arguments)
    parameters = "\n".join(
        _parameter(name, *pair, elements.parameter) for pair in arguments.items()
    )
    return f'<{elements.invoke} name="{function["name"]}">\n{parameters}\n</{elements.invoke}>\n'


def _parameter(name: str, key: str, value: object, element: str) -> str:
    is_string, written = (
        ("true", value) if isinstance(value, str) else ("false", json_of(name, value))
    )
    return f'<{element} name="{key}" string="{is_string}">{written}</{element}>'


def _function(name: str, entry: object) -> Message:
    """A tool or a call of one, with or without the {"function": ...} around it."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise wrong(name, 'a function with a "name"', entry)
    return function
