"""What the prompts of DeepSeek V4 and V4.1 share: their turns, and the passages in them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from abyssal._arguments import wrong
from abyssal._text.dsml import Elements, Message, content_of, json_of, schemas_of
from abyssal._text.tags import ASSISTANT, END_THINK, THINK, USER

RESULT, END_RESULT = "<tool_result>", "</tool_result>"

# The model was trained on exactly the words of these passages.
_TOOLS_PASSAGE = (
    "\n\n## Tools\n\n"
    "You have access to a set of tools to help answer the user's question. You can invoke tools by "
    'writing a "<{calls}>" block like the following:\n\n'
    '<{calls}>\n<{invoke} name="$TOOL_NAME">\n'
    '<{parameter} name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{parameter}>\n'
    '...\n</{invoke}>\n<{invoke} name="$TOOL_NAME2">\n...\n</{invoke}>\n</{calls}>\n\n'
    'String parameters should be specified as is and set `string="true"`. For all other types '
    '(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.'
    f"\n\nIf thinking_mode is enabled (triggered by {THINK}), you MUST output your complete "
    f"reasoning inside {THINK}...{END_THINK} BEFORE any tool calls or final response.\n\n"
    f"Otherwise, output directly after {END_THINK} with tool calls or final response.\n\n"
    "### Available Tool Schemas\n\n{schemas}\n"
    "You MUST strictly follow the above defined tool name and parameter schemas to invoke tool "
    "calls.\n"
)
_SCHEMA_PASSAGE = (
    "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
)

# What starts a turn, other than a reply. Only V4.1 has a tag for the system.
TURN_TAGS = {
    "system": "",
    "user": USER,
    "developer": USER,
    "latest_reminder": "<｜latest_reminder｜>",
}
ASKING_ROLES = ("user", "developer")
_TASKS = ("action", "query", "authority", "domain", "title", "read_url")


@dataclass(frozen=True)
class Turn:
    role: str
    messages: list[tuple[str, Message]]
    """Each with its name."""

    @property
    def task(self) -> object:
        return self.messages[-1][1].get("task") if self.messages else None


def with_names(messages: Sequence[Message]) -> list[tuple[str, Message]]:
    return [(f"messages[{index}]", message) for index, message in enumerate(messages)]


def turns_of(named: Iterable[tuple[str, Message]]) -> Iterator[Turn]:
    """The first is the system's, even if empty. Results and users' texts in a row share one."""
    turn = Turn("system", [])
    for name, message in named:
        role = "user" if message["role"] == "tool" else message["role"]
        if role != "assistant" and role not in TURN_TAGS:
            expected = "system, user, assistant, tool, developer or latest_reminder"
            raise wrong(f"the role of {name}", expected, role)
        if role != turn.role or role not in ("system", "user") or turn.task is not None:
            yield turn
            turn = Turn(role, [])
        turn.messages.append((name, message))
    yield turn


def has_tools(messages: Sequence[Message], variables: Mapping[str, object]) -> bool:
    """Then every turn keeps its reasoning."""
    return any(each.get("tools") for each in (variables, *messages))


def reply_opening(reasons: bool) -> str:
    return ASSISTANT + (THINK if reasons else END_THINK)


def text_of(name: str, message: Message, elements: Elements) -> str:
    content = content_of(name, message)
    if message["role"] == "tool":
        return RESULT + content + END_RESULT
    if message["role"] in ("system", "developer"):
        return content + passages_of(f"{name}.", message, elements)
    return content


def passages_of(prefix: str, fields: Mapping[str, object], elements: Elements) -> str:
    """On the tools, and on the reply's schema. `prefix` goes before a field's name in an error."""
    passages = ""
    if schemas := schemas_of(f"{prefix}tools", fields.get("tools")):
        passages += _TOOLS_PASSAGE.format(schemas=schemas, **vars(elements))
    if schema := fields.get("response_format"):
        passages += _SCHEMA_PASSAGE + json_of(f"{prefix}response_format", schema)
    return passages


def task_of(turn: Turn, thinking: bool) -> str:
    """It asks for a short label, such as a title, in place of a reply."""
    if turn.task not in _TASKS:
        raise wrong(f"the task of {turn.messages[-1][0]}", f"one of {', '.join(_TASKS)}", turn.task)
    opening = reply_opening(thinking) if turn.task == "action" else ""
    return f"{opening}<｜{turn.task}｜>"
