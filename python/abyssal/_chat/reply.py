"""Splits a reply into reasoning, content and tool calls while it is being written."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from abyssal._chat.scanner import Delta, Reading, Scanner, Trimmed
from abyssal._chat.syntax import Syntax
from abyssal._chat.tools import Offer
from abyssal._text.v32_format import END_THINK, THINK


@dataclass(frozen=True)
class ReplyFormat:
    """What to look for in a reply. The default is plain text."""

    reasoning: Literal["open", "possible", "none"] = "none"
    """"open" if the prompt has the opening tag, and "possible" if the model may write it."""
    syntax: Syntax | None = None
    offer: Offer = field(default_factory=lambda: Offer({}))


class ReplyParser:
    stop_string: str | None = None
    """The one that ended the reply. Only the content is searched for them."""

    def __init__(self, format: ReplyFormat, stops: Sequence[str] = ()) -> None:
        self.done = False
        self._format = format
        self._stops = tuple(stops)
        self._scanner = Scanner()
        self._reading = self._read()

    @property
    def surplus(self) -> int:
        """How many of the characters so far belong to a stop string or come after it."""
        return len(self.stop_string) + len(self._scanner.unread) if self.stop_string else 0

    def push(self, text: str, is_last: bool = False) -> list[Delta]:
        scanner = self._scanner
        scanner.unread += text
        scanner.ended = is_last
        try:
            next(self._reading)
        except StopIteration:
            self.done = True
        deltas, scanner.deltas = scanner.deltas, []
        return deltas

    def _read(self) -> Reading[None]:
        scanner, reasoning = self._scanner, self._format.reasoning
        opens = reasoning != "none" and (yield from scanner.accept(THINK))
        if opens or reasoning == "open":
            yield from scanner.skip("\n")
            into = functools.partial(scanner.emit, "reasoning")
            if not (yield from scanner.until(END_THINK, into=into)):
                into(scanner.rest())
            yield from scanner.skip("\n")
        yield from self._read_answer()

    def _read_answer(self) -> Reading[None]:
        scanner, syntax, offer = self._scanner, self._format.syntax, self._format.offer
        triggers = (syntax.trigger,) if syntax else ()
        while True:
            # The newlines before a call belong to its syntax, and templates write them again.
            content = Trimmed(functools.partial(scanner.emit, "content"), "\n" if syntax else "")
            marker = yield from scanner.until(*triggers, *self._stops, into=content)
            if syntax is None or marker != syntax.trigger:
                break
            if offer.max_calls == 0 or (yield from syntax.read(scanner, offer)) or scanner.spent:
                return
            yield from scanner.skip("\n")
        if marker is None:
            content(scanner.rest())
        content.release()
        self.stop_string = marker


def assemble(deltas: Sequence[Delta], call_id: str) -> dict[str, Any]:
    """The assistant's message in OpenAI's shape. The calls' ids are `call_id` and a number."""
    texts: dict[str, list[str]] = {"reasoning": [], "content": []}
    calls: list[tuple[str, list[str]]] = []
    for kind, text in deltas:
        if kind == "call":
            calls.append((text, []))
        else:
            (calls[-1][1] if kind == "arguments" else texts[kind]).append(text)

    content = "".join(texts["content"])
    message: dict[str, Any] = {"role": "assistant", "content": content or (None if calls else "")}
    if texts["reasoning"]:
        message["reasoning_content"] = "".join(texts["reasoning"])
    if calls:
        message["tool_calls"] = [
            {
                "id": f"{call_id}{index}",
                "type": "function",
                "function": {"name": name, "arguments": "".join(arguments)},
            }
            for index, (name, arguments) in enumerate(calls)
        ]
    return message
