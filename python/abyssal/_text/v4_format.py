"""The prompt format of DeepSeek V4, which is published as code and not as a template."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from abyssal._arguments import wrong
from abyssal._errors import Error
from abyssal._text.dsml import Elements, Message, content_of, json_of, reply_of, schemas_of
from abyssal._text.tags import ASSISTANT, BOS, END_THINK, MARKUP, THINK, USER

ELEMENTS = Elements(f"{MARKUP}tool_calls")
RESULT, END_RESULT = "<tool_result>", "</tool_result>"

# The model was trained on exactly the words of these passages.
_ABSOLUTE_EFFORT = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to "
    "resolve the root cause, rigorously stress-testing your logic against all potential paths, "
    "edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, "
    "considered alternative, and rejected hypothesis to ensure absolutely no assumption is left "
    "unchecked.\n\n"
)
_BEYOND = "Reasoning Effort: Beyond maximum"
_BEYOND_EFFORT = (
    f"{_BEYOND} — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: "
    "exhaustively decompose the problem into its most fundamental components, trace every causal "
    "chain to its root, and resolve the underlying cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles "
    "and are certain that no assumption remains unchecked and no error remains undiscovered.\n\n"
)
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

# The level for each name that clients send, as DeepSeek's deepseek-recipe has it.
_LEVELS = {
    **dict.fromkeys(("minimal", "low"), "low"),
    **dict.fromkeys(("medium", "high", "xhigh"), "high"),
    "max": "max",
}
# What starts a turn. A reply's tag ends the turn before it.
_TURN_TAGS = {
    "system": "",
    "user": USER,
    "developer": USER,
    "latest_reminder": "<｜latest_reminder｜>",
}
_ASKING_ROLES = ("user", "developer")
_TASKS = ("action", "query", "authority", "domain", "title", "read_url")


@dataclass(frozen=True)
class Release:
    efforts: Mapping[str, str]
    """By level, the text with which a prompt starts if the model is to think."""
    default_effort: str = "low"
    elements: Elements = ELEMENTS


_APRIL = Release({"low": "", "high": "", "max": _ABSOLUTE_EFFORT})
_0731 = Release({"low": "", "high": _ABSOLUTE_EFFORT, "max": _BEYOND_EFFORT})


def release_of(config: Mapping[str, object], template: str) -> Release:
    """A GGUF file may show its release only by the template that it carries."""
    return _0731 if config.get("dspark_block_size") or _BEYOND in template else _APRIL


@dataclass(frozen=True)
class _Turn:
    role: str
    messages: list[tuple[str, Message]]
    """Each with its name."""

    @property
    def task(self) -> object:
        return self.messages[-1][1].get("task") if self.messages else None


def render(
    release: Release,
    messages: Sequence[Message],
    variables: Mapping[str, object],
    thinking: bool,
    opens: bool,
) -> str:
    """If it `opens` a reply, and the last message asks for one, it ends where that starts.

    The `variables` are `tools`, `response_format` and `reasoning_effort`. Tools' results must be in
    the order of their calls.
    """
    turns = list(_turns(messages))
    effort = _effort(release, variables.get("reasoning_effort"))
    has_tools = any(each.get("tools") for each in (variables, *messages))
    asking = [at for at, turn in enumerate(turns) if turn.role in _ASKING_ROLES]
    first_with_reasoning = 0 if has_tools else max(asking, default=0)

    parts = [BOS, effort if thinking else ""]
    for at, turn in enumerate(turns):
        reasons = thinking and at >= first_with_reasoning
        if turn.role == "assistant":
            has_thought = reasons and turns[at - 1].task is None
            parts.append(reply_of(*turn.messages[0], has_thought, release.elements))
        else:
            texts = (_text(*entry, release.elements) for entry in turn.messages)
            parts += [_TURN_TAGS[turn.role], "\n\n".join(texts)]
        if at == 0:
            parts.append(_passages("", variables, release.elements))

        following = turns[at + 1] if at + 1 < len(turns) else None
        if following and following.role == "system" and turn.role != "assistant":
            # It has no tag, so it would pass for the end of the text before it.
            name = following.messages[0][0]
            raise Error(f"{name} is a system message, which must come first or follow a reply")
        if following and following.role not in ("assistant", "latest_reminder"):
            continue
        if turn.task is not None:
            parts.append(_task(turn, thinking))
        elif turn.role in _ASKING_ROLES and (following or opens):
            parts += [ASSISTANT, THINK if reasons else END_THINK]
    return "".join(parts)


def _turns(messages: Sequence[Message]) -> Iterator[_Turn]:
    """The first is the system's, even if empty. Results and users' texts in a row share one."""
    turn = _Turn("system", [])
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        role = "user" if message["role"] == "tool" else message["role"]
        if role != "assistant" and role not in _TURN_TAGS:
            expected = "system, user, assistant, tool, developer or latest_reminder"
            raise wrong(f"the role of {name}", expected, role)
        if role != turn.role or role not in ("system", "user") or turn.task is not None:
            yield turn
            turn = _Turn(role, [])
        turn.messages.append((name, message))
    yield turn


def _effort(release: Release, asked: object) -> str:
    if asked is None:
        return release.efforts[release.default_effort]
    if not isinstance(asked, str) or asked not in _LEVELS:
        raise wrong("reasoning_effort", f"one of {', '.join(_LEVELS)}", asked)
    return release.efforts[_LEVELS[asked]]


def _text(name: str, message: Message, elements: Elements) -> str:
    content = content_of(name, message)
    if message["role"] == "tool":
        return RESULT + content + END_RESULT
    if message["role"] in ("system", "developer"):
        return content + _passages(f"{name}.", message, elements)
    return content


def _passages(prefix: str, fields: Mapping[str, object], elements: Elements) -> str:
    """On the tools, and on the reply's schema. `prefix` goes before a field's name in an error."""
    passages = ""
    if schemas := schemas_of(f"{prefix}tools", fields.get("tools")):
        passages += _TOOLS_PASSAGE.format(schemas=schemas, **vars(elements))
    if schema := fields.get("response_format"):
        passages += _SCHEMA_PASSAGE + json_of(f"{prefix}response_format", schema)
    return passages


def _task(turn: _Turn, thinking: bool) -> str:
    """It asks for a short label, such as a title, in place of a reply."""
    if turn.task not in _TASKS:
        raise wrong(f"the task of {turn.messages[-1][0]}", f"one of {', '.join(_TASKS)}", turn.task)
    opening = ASSISTANT + (THINK if thinking else END_THINK) if turn.task == "action" else ""
    return f"{opening}<｜{turn.task}｜>"
