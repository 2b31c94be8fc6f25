"""Splits a reply into reasoning, content and tool calls while it is being written."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from abyssal._chat.calls import Piece, divide, line_goes_on
from abyssal._chat.json_calls import QWEN, R1
from abyssal._chat.markdown import Markdown
from abyssal._chat.scanner import Reading, Scanner, Trimmed
from abyssal._chat.syntax import LONGEST_HEAD, Syntax, Written
from abyssal._chat.tagged_calls import DSML_V4, DSML_V41, GLM
from abyssal._chat.tools import Offer
from abyssal._text.tags import END_THINK, THINK


class Delta(NamedTuple):
    """More of a reply. A call comes whole: its `text` is its arguments, as JSON."""

    kind: Literal["reasoning", "content", "call"]
    text: str
    name: str = ""


@dataclass(frozen=True)
class ReplyFormat:
    """What to look for in a reply. The default is plain text."""

    reasoning: Literal["open", "possible", "none"] = "none"
    """"open" if the prompt has the opening tag, and "possible" if the model may write it."""
    syntax: Syntax | None = None
    offer: Offer = field(default_factory=lambda: Offer({}))
    is_json: bool = False
    """The answer is held to a schema, so calls can only take its place."""


class ReplyParser:
    stop_string: str | None = None
    """The one that ended the reply. Only the content is searched for them."""

    def __init__(self, format: ReplyFormat, stops: Sequence[str] = ()) -> None:
        self.done = False
        self.deltas: list[Delta] = []
        self.reasoning_pushes = 0
        """How many of the pushes were reasoning, with its tags."""
        self._format = format
        self._stops = tuple(stops)
        # A distil of R1 may fall back on Qwen's syntax, and GLM's has the same outer tags.
        self._syntaxes = [format.syntax] if format.syntax else []
        self._syntaxes += [QWEN] if format.syntax in (R1, GLM) else []
        self._syntaxes += [DSML_V4] if format.syntax is DSML_V41 else []  # Without the spaces.
        self._thought, self._answer = Markdown(), Markdown()
        self._has_answer = False
        self._openers = tuple({opener for each in self._syntaxes for opener in each.openers})
        self._scanner = Scanner()
        self._reading = self._read()
        self._new: list[Delta] = []
        self._pushes = 0
        self._is_cut = False

    @property
    def surplus(self) -> int:
        """How many of the characters so far belong to a stop string or come after it."""
        return len(self.stop_string) + len(self._scanner.unread) if self.stop_string else 0

    def push(self, text: str, ending: Literal["finished", "cut"] | None = None) -> list[Delta]:
        """What `text` adds. A reply is "finished" if the model itself ended it."""
        self._pushes += 1
        self._scanner.unread += text
        self._scanner.ended, self._is_cut = ending is not None, ending == "cut"
        try:
            next(self._reading)
        except StopIteration:
            self.done = True
        new, self._new = self._new, []
        return new

    def _read(self) -> Reading[None]:
        scanner, reasoning = self._scanner, self._format.reasoning
        opens = reasoning != "none" and (yield from scanner.accept(THINK))
        if opens or reasoning == "open":
            yield from scanner.skip("\n")
            is_closed = yield from self._read_reasoning()
            if not (is_closed or opens or self._is_cut):
                # The model skipped the thought that the prompt had opened, so that was its answer.
                yield from self._give([Piece("".join(delta.text for delta in self.deltas))])
                return
            yield from scanner.skip("\n")
        yield from self._read_answer()

    def _read_reasoning(self) -> Reading[bool]:
        """Whether it came to an end: its closing tag, or calls with which the reply finishes."""
        scanner = self._scanner
        while marker := (yield from scanner.until(END_THINK, *self._openers, into=self._think)):
            if marker == END_THINK:
                self.reasoning_pushes = self._pushes
                return True
            scanner.unread = marker + scanner.unread
            if syntax := (yield from self._call_ahead(self._thought)):
                return (yield from self._read_calls_in_reasoning(syntax))
            self._think(scanner.unread[0])
            scanner.unread = scanner.unread[1:]
        return False

    def _read_calls_in_reasoning(self, syntax: Syntax) -> Reading[bool]:
        """They are drafts, unless nothing else follows them."""
        held: list[str] = []
        is_closed = (yield from self._scanner.until(END_THINK, into=held.append)) is not None
        pieces = [Piece("".join(held))]
        if (yield from self._scanner.is_blank()) and not self._is_cut:
            pieces = divide(Written(pieces[0].text, self._format.offer, False, False), syntax)
        calls = list(itertools.takewhile(lambda piece: piece.call, reversed(pieces)))[::-1]
        self._think("".join(piece.text for piece in pieces[: len(pieces) - len(calls)]))
        yield from self._give(calls)
        return is_closed or bool(calls)

    def _read_answer(self) -> Reading[None]:
        scanner = self._scanner
        # The newlines before a call belong to its syntax, and templates write them again.
        content = Trimmed(self._say, "\n" if self._syntaxes else "")

        def add(text: str) -> None:
            self._answer.add(text)
            self._has_answer = self._has_answer or bool(text.strip())
            content(text)

        while marker := (yield from scanner.until(*self._openers, *self._stops, into=add)):
            if marker in self._stops:
                break
            scanner.unread = marker + scanner.unread
            syntax = yield from self._call_ahead(self._answer)
            if syntax and not (self._format.is_json and self._has_answer):
                yield from self._read_calls(syntax, content)
                return
            if stops := [stop for stop in self._stops if scanner.unread.startswith(stop)]:
                marker = min(stops, key=len)
                scanner.unread = scanner.unread.removeprefix(marker)
                break
            add(scanner.unread[0])
            scanner.unread = scanner.unread[1:]
        content.release()
        self.stop_string = marker

    def _read_calls(self, syntax: Syntax, content: Trimmed) -> Reading[None]:
        held: list[str] = []
        yield from self._scanner.until(into=held.append)
        offer = self._format.offer
        is_enforced = offer.is_enforced and syntax is self._format.syntax
        pieces = divide(Written("".join(held), offer, self._is_cut, is_enforced), syntax)
        if self._answer.is_in_line and line_goes_on(pieces):
            pieces = [Piece("".join(held))]
        if pieces[0].call is None:
            content.release()
        yield from self._give(pieces)

    def _call_ahead(self, before: Markdown) -> Reading[Syntax | None]:
        """The syntax of the call that the unread text starts with, if it does."""
        ahead = yield from self._scanner.peek(LONGEST_HEAD)
        syntax = next((each for each in self._syntaxes if each.head.match(ahead)), None)
        return None if syntax is None or before.quotes_a_tag() else syntax

    def _give(self, pieces: Sequence[Piece]) -> Reading[None]:
        """The pieces of a reply that has ended."""
        scanner, calls = self._scanner, 0
        for index, (text, call) in enumerate(pieces):
            if call is not None:
                self._emit(Delta("call", call.arguments, call.name))
                if (calls := calls + 1) == self._format.offer.max_calls:
                    return
                continue
            scanner.unread = text
            self.stop_string = yield from scanner.until(*self._stops, into=self._say)
            if self.stop_string:
                scanner.unread += "".join(piece.text for piece in pieces[index + 1 :])
                return

    def _think(self, text: str) -> None:
        if text:
            self.reasoning_pushes = self._pushes
            self._thought.add(text)
            self._emit(Delta("reasoning", text))

    def _say(self, text: str) -> None:
        if text:
            self._emit(Delta("content", text))

    def _emit(self, delta: Delta) -> None:
        self.deltas.append(delta)
        self._new.append(delta)


def assemble(deltas: Sequence[Delta], call_id: str) -> dict[str, Any]:
    """The assistant's message in OpenAI's shape. The calls' ids are `call_id` and a number."""
    reasoning = "".join(delta.text for delta in deltas if delta.kind == "reasoning")
    content = "".join(delta.text for delta in deltas if delta.kind == "content")
    calls = [delta for delta in deltas if delta.kind == "call"]
    message: dict[str, Any] = {"role": "assistant", "content": content or (None if calls else "")}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            tool_call(call, f"{call_id}{index}") for index, call in enumerate(calls)
        ]
    return message


def tool_call(call: Delta, call_id: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.text}
    return {"id": call_id, "type": "function", "function": function}
