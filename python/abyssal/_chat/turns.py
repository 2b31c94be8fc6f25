"""Arranges messages so that a template shows each in its place, and a prompt grows at its end."""

import itertools
from collections.abc import Iterable

from abyssal._chat.habits import Habits
from abyssal._chat.history import Message, with_joined_parts
from abyssal._text.v4_turns import END_RESULT, RESULT

_NOTE_TAG = "<system-message>"


def with_system_text(messages: list[Message], addition: str) -> list[Message]:
    """Added to the system messages with which the conversation starts."""
    if count := _leading_system_count(messages):
        return [
            *messages[: count - 1],
            _joined(messages[count - 1], after=addition),
            *messages[count:],
        ]
    return [{"role": "system", "content": addition}, *messages]


def with_notes_in_place(messages: list[Message], habits: Habits) -> list[Message]:
    """A system message that the template would move or drop becomes a note in a nearby turn."""
    messages = [_without_note_tag(message, habits) for message in messages]
    count = _leading_system_count(messages)
    if count and not habits.shows_first_system:
        count = 0
    elif not any(_is_system(message) for message in messages[1:]) or habits.keeps_later_system:
        return messages
    placed = [{"role": "system", "content": _text_of(messages[:count])}] if count else []
    pending: list[Message] = []
    for is_system, run in itertools.groupby(messages[count:], _is_system):
        if is_system:
            if placed and placed[-1]["role"] == "tool" and habits.has_results_in_user_turns:
                placed.append({"role": "user", "content": _as_notes(run)})  # After its end tag.
            elif placed and placed[-1]["role"] != "assistant":
                placed[-1] = _joined(placed[-1], after=_as_notes(run))
            else:
                pending = list(run)
            continue
        first, *others = run
        if pending and first["role"] == "assistant":
            placed.append({"role": "user", "content": _as_notes(pending)})
        elif pending and placed and first["role"] == "user" and habits.keeps_system_after_reply:
            placed += pending
        elif pending:
            first = _joined(first, before=_as_notes(pending))
        placed += [first, *others]
        pending = []
    return [*placed, {"role": "user", "content": _as_notes(pending)}] if pending else placed


def without_result_tags(message: Message, habits: Habits) -> Message:
    """So that a user cannot forge a tool's result, nor a tool end its own and speak as the user."""
    for tag in (RESULT, END_RESULT):
        if _has_typed(message, tag) and habits.has_results_in_user_turns:
            message = _respelled(message, tag)
    return message


def with_turns_opened(messages: list[Message], habits: Habits, wants_reply: bool) -> list[Message]:
    """Where a template opens a reply only after a user's turn, an empty one goes before it."""
    upcoming = [{"role": "assistant"}] if wants_reply else []
    opened: list[Message] = []
    for message in messages + upcoming:
        follows_reply = opened and opened[-1]["role"] == message["role"] == "assistant"
        if follows_reply and not habits.replies_after_reply:
            if message.get("tool_calls") and not opened[-1].get("tool_calls"):
                # One reply, which a client has sent as its text and then its calls.
                earlier = opened.pop()
                thoughts = (each.get("reasoning_content") for each in (earlier, message))
                message = message | {"content": _text_of([earlier, message])}
                if reasoning := "\n\n".join(filter(None, thoughts)):
                    message["reasoning_content"] = reasoning
            else:
                opened.append({"role": "user", "content": ""})
        opened.append(message)
    return opened[: len(opened) - len(upcoming)]


def reasoning_spans(
    messages: list[Message], kept_turns: int | None, habits: Habits
) -> list[list[Message]]:
    """The messages, cut before each user's message that must not erase the reasoning before it.

    A turn starts with a question. What a user says right after a tool's result is a part of one.
    """
    spoken = [(at, each["role"]) for at, each in enumerate(messages) if not _is_system(each)]
    entries = [
        (at, earlier)
        for (_, earlier), (at, role) in itertools.pairwise(spoken)
        if role == "user" and earlier != "user"
    ]
    questions = [at for at, earlier in entries if earlier != "tool"]
    start = questions[-kept_turns] if kept_turns and kept_turns <= len(questions) else 0
    cuts = [at for at, _ in entries if at > start]
    if cuts and habits.forgets_reasoning_at != "question":
        cuts = [at for at in questions if at > start and habits.forgets_reasoning_at]
    return [messages[begin:end] for begin, end in itertools.pairwise([0, *cuts, len(messages)])]


def _is_system(message: Message) -> bool:
    return bool(message["role"] == "system")


def _leading_system_count(messages: list[Message]) -> int:
    return sum(1 for _ in itertools.takewhile(_is_system, messages))


def _without_note_tag(message: Message, habits: Habits) -> Message:
    """It is not a token, so only another spelling keeps a user or a tool from forging a note."""
    is_forged = _has_typed(message, _NOTE_TAG) and not habits.keeps_later_system
    return _respelled(message, _NOTE_TAG) if is_forged else message


def _has_typed(message: Message, tag: str) -> bool:
    content = message.get("content")
    return message["role"] in ("user", "tool") and isinstance(content, str) and tag in content


def _respelled(message: Message, tag: str) -> Message:
    return message | {"content": message["content"].replace(tag, "&lt;" + tag[1:])}


def _as_notes(messages: Iterable[Message]) -> str:
    return "\n\n".join(f"{_NOTE_TAG}\n{_text_of([each])}\n</{_NOTE_TAG[1:]}" for each in messages)


def _text_of(messages: list[Message]) -> str:
    return "\n\n".join(filter(None, (with_joined_parts(each).get("content") for each in messages)))


def _joined(message: Message, before: str = "", after: str = "") -> Message:
    return message | {"content": _text_of([{"content": before}, message, {"content": after}])}
