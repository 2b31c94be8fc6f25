"""The prompt format of DeepSeek V3.2, which is published as code and not as a template."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from abyssal._arguments import items, text, wrong
from abyssal._errors import Error

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
THINK = "<think>"
END_THINK = "</think>"
MARKUP = "｜DSML｜"

# The model was trained on exactly these words.
TOOLS_PASSAGE = (
    "## Tools\n\n"
    "You have access to a set of tools you can use to answer the user's question.\n"
    f'You can invoke functions by writing a "<{MARKUP}function_calls>" block like the following '
    "as part of your reply to the user:\n"
    f"<{MARKUP}function_calls>\n"
    f'<{MARKUP}invoke name="$FUNCTION_NAME">\n'
    f'<{MARKUP}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE'
    f"</{MARKUP}parameter>\n...\n</{MARKUP}invoke>\n"
    f'<{MARKUP}invoke name="$FUNCTION_NAME2">\n...\n</{MARKUP}invoke>\n'
    f"</{MARKUP}function_calls>\n\n"
    "String and scalar parameters should be specified as is without any escaping or quotes, while "
    'lists and objects should use JSON format. The "string" attribute should be set to "true" for '
    'string type parameters and "false" for other types (numbers, booleans, arrays, objects).\n\n'
    "If the thinking_mode is enabled, then after function results you should strongly consider "
    "outputting a thinking block. Here is an example:\n\n"
    f"<{MARKUP}function_calls>\n...\n</{MARKUP}function_calls>\n\n"
    "<function_results>\n...\n</function_results>\n\n"
    f"{THINK}...thinking about results{END_THINK}\n\n"
    "Here are the functions available in JSONSchema format:\n<functions>\n"
)

_SYSTEM_ROLES = ("system", "developer")

Message = Mapping[str, Any]


def render(
    messages: Sequence[Message], tools: object = None, thinking: bool = False, opens: bool = True
) -> str:
    """If it `opens` a reply, and the last message isn't one, it ends where that starts."""
    named = [(f"messages[{index}]", message) for index, message in enumerate(messages)]
    system = [_content(*entry) for entry in named if entry[1]["role"] in _SYSTEM_ROLES]
    parts = [BOS, "\n\n".join(system), _tools(tools)]

    turns = [entry for entry in named if entry[1]["role"] not in _SYSTEM_ROLES]
    runs = [(role, list(run)) for role, run in itertools.groupby(turns, lambda e: e[1]["role"])]
    last_user = max((at for at, (role, _) in enumerate(runs) if role == "user"), default=-1)
    calls: Sequence[Message] = []
    for at, (role, run) in enumerate(runs):
        # Reasoning is kept only for the question that is being answered.
        reasons = thinking and at >= last_user
        opening = THINK if reasons else END_THINK
        is_answered = runs[at + 1][0] == "assistant" if at + 1 < len(runs) else opens
        if role == "user":
            questions = (USER + _content(*entry) for entry in run)
            parts.append((ASSISTANT + END_THINK).join(questions))
            parts.append(ASSISTANT + opening if is_answered else "")
        elif role == "assistant":
            parts += [_reply(name, message, reasons) for name, message in run]
        elif role == "tool":
            parts += [_results(run, calls), opening if is_answered else ""]
        else:
            raise wrong(f"the role of {run[0][0]}", "system, user, assistant or tool", role)
        calls = (role == "assistant" and run[-1][1].get("tool_calls")) or []
    return "".join(parts)


def _content(name: str, message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    pieces = []
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise wrong(f"each part of the content of {name}", 'of type "text"', part)
        pieces.append(text(f"the text of a part of {name}", part.get("text")))
    return "".join(pieces)


def _tools(tools: object) -> str:
    listed = [] if tools is None else items("tools", tools, "a list of functions")
    schemas = [_json("tools", _function(f"tools[{at}]", tool)) for at, tool in enumerate(listed)]
    return "\n\n" + TOOLS_PASSAGE + "\n".join(schemas) + "\n</functions>\n" if schemas else ""


def _reply(name: str, message: Message, reasons: bool) -> str:
    reply = _content(name, message)
    reasoning, closing = message.get("reasoning_content", message.get("reasoning")), END_THINK
    if reasoning is None and reply.startswith(THINK) and END_THINK not in reply:
        reasoning, closing, reply = reply, "", ""  # It is unfinished, and may be continued.
    elif reasoning is None:  # A reply may come back whole, as the model wrote it.
        reasoning, _, reply = reply.rpartition(END_THINK)
    if reasons:
        reply = text(f"the reasoning of {name}", reasoning).removeprefix(THINK) + closing + reply
    if calls := message.get("tool_calls"):
        listed = items(f"the tool_calls of {name}", calls, "a list of calls")
        invocations = "".join(_invocation(f"a tool call of {name}", call) for call in listed)
        reply += f"\n\n<{MARKUP}function_calls>\n{invocations}</{MARKUP}function_calls>"
    return reply + EOS


def _invocation(name: str, call: object) -> str:
    function = _function(name, call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise Error(f"the arguments of {name} are not JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise wrong(f"the arguments of {name}", "a JSON object", arguments)
    parameters = "\n".join(_parameter(name, key, value) for key, value in arguments.items())
    return f'<{MARKUP}invoke name="{function["name"]}">\n{parameters}\n</{MARKUP}invoke>\n'


def _parameter(name: str, key: str, value: object) -> str:
    is_string, written = (
        ("true", value) if isinstance(value, str) else ("false", _json(name, value))
    )
    return f'<{MARKUP}parameter name="{key}" string="{is_string}">{written}</{MARKUP}parameter>'


def _results(run: list[tuple[str, Message]], calls: Sequence[Message]) -> str:
    if len(run) > len(calls):
        first = str(run[0][1].get("tool_call_id"))[:100]
        raise Error(
            f"from the id {first!r} on, {len(run)} tool results answer {len(calls)} tool calls"
        )
    # Only its place ties a result to its call, and clients send results as they finish, or never.
    places = {str(call.get("id")): at for at, call in enumerate(calls)}
    order = [places.get(str(message.get("tool_call_id"))) for _, message in run]
    if None in order or len(set(order)) < len(order) or len(places) < len(calls):
        order = list(range(len(run)))
    contents = {at: _content(*entry) for at, entry in zip(order, run, strict=True)}
    results = "".join(f"\n<result>{contents.get(at, '')}</result>" for at in range(len(calls)))
    return f"\n\n<function_results>{results}\n</function_results>\n\n"


def _function(name: str, entry: object) -> Message:
    """A tool or a call of one, with or without the {"function": ...} around it."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise wrong(name, 'a function with a "name"', entry)
    return function


def _json(name: str, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"{name} must hold only JSON values: {error}") from None
