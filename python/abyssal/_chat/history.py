"""Turns the messages that clients send into those that a template expects."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from abyssal._arguments import wrong
from abyssal._chat.dialect import Dialect
from abyssal._chat.habits import Habits
from abyssal._chat.json_calls import KIMI, JsonCalls
from abyssal._text.results import in_call_order

Message: TypeAlias = dict[str, Any]


def in_usual_terms(message: Message, habits: Habits) -> Message:
    """Clients have two names for the reasoning and for the system's role, and templates one."""
    if message.get("reasoning_content") is None and message.get("reasoning") is not None:
        message = message | {"reasoning_content": message["reasoning"]}
    if message["role"] != "developer" or (message.get("tools") and habits.shows_developers_tools):
        return message
    return message | {"role": "system"}


def with_speaker(message: Message) -> Message:
    """For a template that ignores names. The model would copy one from its own turns."""
    if message["role"] != "user" or not message.get("name"):
        return message
    return message | {"content": f"{message['name']}: {with_joined_parts(message)['content']}"}


def with_joined_parts(message: Message) -> Message:
    """A template would join them too, and might so complete a tag that no part holds whole."""
    if not isinstance(message.get("content"), list):
        return message
    pieces = []
    for part in message["content"]:
        match part:
            case {"type": "text", "text": str(piece)}:
                pieces.append(piece)
            case _:
                raise wrong("each part of a message's content", 'of type "text"', part)
    return message | {"content": "".join(pieces)}


def in_dialect(messages: list[Message], dialect: Dialect, is_open: bool) -> list[Message]:
    """With the calls as the template takes them, each followed by their results in order.

    If `is_open`, the content of the last message is to be continued.
    """
    rewritten: list[Message] = []
    numbers = itertools.count()
    ids: list[tuple[object, object]] = []  # Of the latest calls: as sent, and as rewritten.
    for is_reply, run in itertools.groupby(messages, lambda each: each["role"] == "assistant"):
        if not is_reply:
            listed = list(run)
            results = [message for message in listed if message["role"] == "tool"]
            others = [message for message in listed if message["role"] != "tool"]
            rewritten += _results(results, ids) + others if ids else listed
            continue
        for message in run:
            numbers = itertools.count() if dialect.numbers_each_turn else numbers
            pairs = [_call(call, dialect, numbers) for call in message.get("tool_calls", [])]
            ids = [(sent_id, call["id"]) for sent_id, call in pairs]
            if pairs:
                content: object = message.get("content") or ""
                if dialect.needs_null_content and not (is_open and message is messages[-1]):
                    if content:  # The template shows either text or calls, so each gets a turn.
                        rewritten.append({"role": message["role"], "content": content})
                    content = None
                message = message | {"content": content, "tool_calls": [call for _, call in pairs]}
            rewritten.append(message)
    return rewritten


def _whole_arguments(arguments: str) -> dict[str, Any]:
    """Of a call that was cut short, the arguments that are whole."""
    import pydantic_core  # Slow to import.

    with contextlib.suppress(ValueError):
        parsed = pydantic_core.from_json(arguments, allow_inf_nan=False, allow_partial=True)
        if isinstance(parsed, dict):
            return parsed
    return {}


def _call(call: object, dialect: Dialect, numbers: Iterator[int]) -> tuple[object, Message]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise wrong("each tool call", 'a function with a "name"', call)
    assert isinstance(call, Mapping)
    name, sent_id = function["name"], call.get("id")
    arguments = function.get("arguments")
    if not isinstance(arguments, str | Mapping | None):
        raise wrong("the arguments of each tool call", "an object, or its JSON", arguments)
    arguments = _arguments(arguments or "{}", dialect)
    return sent_id, {
        **call,
        # Kimi falls silent after an id of any other form.
        "id": f"functions.{name}:{next(numbers)}" if dialect.syntax is KIMI else sent_id,
        "type": "function",
        "function": {**call.get("function", {}), "name": name, "arguments": arguments},
    }


def _arguments(sent: object, dialect: Dialect) -> object:
    is_tagged = not isinstance(dialect.syntax, JsonCalls)
    # An escape could spell a special token, which a template that parses the string would restore.
    if isinstance(sent, str) and (is_tagged or dialect.parses_arguments or "\\" in sent):
        try:
            sent = json.loads(sent)
        except (ValueError, RecursionError):
            if not is_tagged:  # JSON that was cut short can stand as it was written.
                return sent
            sent = _whole_arguments(str(sent))
    if dialect.parses_arguments or (isinstance(sent, str) and "\\" not in sent):
        return sent
    return json.dumps(sent, ensure_ascii=False, default=dict)


def _results(results: list[Message], ids: list[tuple[object, object]]) -> list[Message]:
    return [
        {**result, "tool_call_id": ids[place][1]} if place < len(ids) else dict(result)
        for place, result in in_call_order(results, [sent_id for sent_id, _ in ids])
    ]
