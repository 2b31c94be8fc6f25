"""The prompt format of DeepSeek V3.2, which is published as code and not as a template."""

import itertools
from collections.abc import Sequence

from abyssal._arguments import wrong
from abyssal._errors import Error
from abyssal._text.dsml import Elements, Message, content_of, reply_of, schemas_of
from abyssal._text.results import in_call_order
from abyssal._text.tags import ASSISTANT, BOS, END_THINK, MARKUP, THINK, USER

ELEMENTS = Elements(f"{MARKUP}function_calls")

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


def render(
    messages: Sequence[Message], tools: object = None, thinking: bool = False, opens: bool = True
) -> str:
    """If it `opens` a reply, and the last message isn't one, it ends where that starts."""
    named = [(f"messages[{index}]", message) for index, message in enumerate(messages)]
    system = [content_of(*entry) for entry in named if entry[1]["role"] in _SYSTEM_ROLES]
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
            questions = (USER + content_of(*entry) for entry in run)
            parts.append((ASSISTANT + END_THINK).join(questions))
            parts.append(ASSISTANT + opening if is_answered else "")
        elif role == "assistant":
            parts += [reply_of(name, message, reasons, ELEMENTS) for name, message in run]
        elif role == "tool":
            parts += [_results(run, calls), opening if is_answered else ""]
        else:
            raise wrong(f"the role of {run[0][0]}", "system, user, assistant or tool", role)
        calls = (role == "assistant" and run[-1][1].get("tool_calls")) or []
    return "".join(parts)


def _tools(tools: object) -> str:
    schemas = schemas_of("tools", tools)
    return f"\n\n{TOOLS_PASSAGE}{schemas}</functions>\n" if schemas else ""


def _results(run: list[tuple[str, Message]], calls: Sequence[Message]) -> str:
    results = [{**message, "content": content_of(name, message)} for name, message in run]
    placed = in_call_order(results, [call.get("id") for call in calls])
    if len(placed) > len(calls):
        first = str(run[0][1].get("tool_call_id"))[:100]
        raise Error(
            f"from the id {first!r} on, {len(placed)} tool results answer {len(calls)} tool calls"
        )
    contents = [result["content"] for _, result in placed] + [""] * (len(calls) - len(placed))
    written = "".join(f"\n<result>{content}</result>" for content in contents)
    return f"\n\n<function_results>{written}\n</function_results>\n\n"
