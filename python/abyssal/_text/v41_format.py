"""The prompt format of DeepSeek V4.1, as DeepSeek's deepseek-recipe writes it.

It has V4's turns, but the system's have a tag, and a reply may follow any of them.
"""

from collections.abc import Mapping, Sequence

from abyssal._arguments import wrong
from abyssal._text import v4_turns
from abyssal._text.dsml import Elements, Message, reply_of
from abyssal._text.tags import BOS, MARKUP, OPEN_END, SYSTEM, THINK
from abyssal._text.v4_turns import Turn

ELEMENTS = Elements(f"{MARKUP} calls", f"{MARKUP} invoke", f"{MARKUP} parameter")

_EFFORT_LINE = (
    "Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
)
_NAMED_EFFORTS = {
    **dict.fromkeys(("minimal", "low"), 50),
    **dict.fromkeys(("medium", "high", "xhigh"), 75),
    **dict.fromkeys(("max", "ultra"), 100),
}
# From a flag, or a client that sends only strings, a number comes as its digits.
_EFFORTS = _NAMED_EFFORTS | {str(number): number for number in range(1, 101)}


def render(
    messages: Sequence[Message], variables: Mapping[str, object], thinking: bool, opens: bool
) -> str:
    """As V4's, but if it `opens` a reply, it does so whatever the last message is."""
    turns = list(v4_turns.turns_of(filter(_is_shown, v4_turns.with_names(messages))))
    effort = _effort_line(variables.get("reasoning_effort"))
    first_with_reasoning = 0 if v4_turns.has_tools(messages, variables) else _question(turns, opens)

    first, *others = _texts(turns[0]) or [""]
    start = (effort if thinking else "") + first + _passages(variables)
    parts = [BOS, *(SYSTEM + text for text in (start, *others) if text)]
    for at, turn in enumerate(turns[1:], 1):
        if turn.role == "assistant":
            reasons = thinking and at > first_with_reasoning
            has_thought = reasons and turns[at - 1].task is None
            parts += [_opening(turns[at - 1], thinking, reasons), _reply(turn, has_thought)]
        elif turn.role == "system":
            parts += [SYSTEM + text for text in _texts(turn)]
        else:
            parts += [v4_turns.TURN_TAGS[turn.role], "\n\n".join(_texts(turn))]
    if opens or turns[-1].task is not None:
        parts.append(_opening(turns[-1], thinking, thinking))
    return "".join(parts)


def _is_shown(named: tuple[str, Message]) -> bool:
    return named[1]["role"] != "system" or bool(v4_turns.text_of(*named, ELEMENTS))


def _texts(turn: Turn) -> list[str]:
    return [v4_turns.text_of(*named, ELEMENTS) for named in turn.messages]


def _question(turns: Sequence[Turn], opens: bool) -> int:
    """The place of the last turn that is a user's, or another's that gets a reply."""
    is_answered = [turn.role == "assistant" for turn in turns[1:]] + [opens]
    places = (
        at
        for at, turn in enumerate(turns)
        if turn.role in v4_turns.ASKING_ROLES or (turn.role != "assistant" and is_answered[at])
    )
    return max(places, default=0)


def _opening(before: Turn, thinking: bool, reasons: bool) -> str:
    if before.task is None:
        return v4_turns.reply_opening(reasons)
    return v4_turns.task_of(before, thinking)


def _reply(turn: Turn, has_thought: bool) -> str:
    """One that is continued, and has no answer yet, goes on with its reasoning."""
    name, message = turn.messages[0]
    content, reasoning = message.get("content"), message.get("reasoning_content") or ""
    if has_thought and isinstance(content, str) and content.startswith(OPEN_END):
        return reasoning.removeprefix(THINK) + content
    return reply_of(name, message, has_thought, ELEMENTS)


def _effort_line(asked: object) -> str:
    is_number = type(asked) is int and 1 <= asked <= 100
    key = "high" if asked is None else str(asked) if is_number else asked
    if not isinstance(key, str) or key not in _EFFORTS:
        expected = f"a whole number from 1 to 100, or one of {', '.join(_NAMED_EFFORTS)}"
        raise wrong("reasoning_effort", expected, asked)
    return _EFFORT_LINE.format(_EFFORTS[key])


def _passages(variables: Mapping[str, object]) -> str:
    tools, schema = variables.get("tools"), variables.get("response_format")
    fields = {
        "tools": [*map(_with_every_field, tools)] if isinstance(tools, list) else tools,
        "response_format": {"type": "json_object"} if schema == {"type": "object"} else schema,
    }
    return v4_turns.passages_of("", fields, ELEMENTS)


def _with_every_field(tool: object) -> object:
    match tool:
        case {"function": {"name": name} as function}:
            return {"name": name, "description": "", "parameters": {}, **function}
    return tool
