"""The prompt format of DeepSeek V4, which is published as code and not as a template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from abyssal._arguments import wrong
from abyssal._errors import Error
from abyssal._text.dsml import Elements, Message, reply_of
from abyssal._text.tags import BOS, MARKUP
from abyssal._text.v4_turns import (
    ASKING_ROLES,
    TURN_TAGS,
    has_tools,
    passages_of,
    reply_opening,
    task_of,
    text_of,
    turns_of,
    with_names,
)

ELEMENTS = Elements(f"{MARKUP}tool_calls")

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

# The level for each name that clients send, as DeepSeek's deepseek-recipe has it.
_LEVELS = {
    **dict.fromkeys(("minimal", "low"), "low"),
    **dict.fromkeys(("medium", "high", "xhigh"), "high"),
    "max": "max",
}


@dataclass(frozen=True)
class Release:
    efforts: Mapping[str, str]
    """By level, the text with which a prompt starts if the model is to think."""
    default_effort: str = "low"


_APRIL = Release({"low": "", "high": "", "max": _ABSOLUTE_EFFORT})
_0731 = Release({"low": "", "high": _ABSOLUTE_EFFORT, "max": _BEYOND_EFFORT})


def release_of(config: Mapping[str, object], template: str) -> Release:
    """A GGUF file may show its release only by the template that it carries."""
    return _0731 if config.get("dspark_block_size") or _BEYOND in template else _APRIL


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
    turns = list(turns_of(with_names(messages)))
    effort = _effort(release, variables.get("reasoning_effort"))
    asking = [at for at, turn in enumerate(turns) if turn.role in ASKING_ROLES]
    first_with_reasoning = 0 if has_tools(messages, variables) else max(asking, default=0)

    parts = [BOS, effort if thinking else ""]
    for at, turn in enumerate(turns):
        reasons = thinking and at >= first_with_reasoning
        if turn.role == "assistant":
            has_thought = reasons and turns[at - 1].task is None
            parts.append(reply_of(*turn.messages[0], has_thought, ELEMENTS))
        else:
            texts = (text_of(*entry, ELEMENTS) for entry in turn.messages)
            parts += [TURN_TAGS[turn.role], "\n\n".join(texts)]
        if at == 0:
            parts.append(passages_of("", variables, ELEMENTS))

        following = turns[at + 1] if at + 1 < len(turns) else None
        if following and following.role == "system" and turn.role != "assistant":
            # It has no tag, so it would pass for the end of the text before it.
            name = following.messages[0][0]
            raise Error(f"{name} is a system message, which must come first or follow a reply")
        if following and following.role not in ("assistant", "latest_reminder"):
            continue
        if turn.task is not None:
            parts.append(task_of(turn, thinking))
        elif turn.role in ASKING_ROLES and (following or opens):
            parts.append(reply_opening(reasons))
    return "".join(parts)


def _effort(release: Release, asked: object) -> str:
    if asked is None:
        return release.efforts[release.default_effort]
    if not isinstance(asked, str) or asked not in _LEVELS:
        raise wrong("reasoning_effort", f"one of {', '.join(_LEVELS)}", asked)
    return release.efforts[_LEVELS[asked]]
