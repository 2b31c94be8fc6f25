"""The syntaxes that write a call's arguments as JSON: those of R1, V3.1 and Kimi K2."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from abyssal._chat.grammar import Grammar, literal
from abyssal._chat.scanner import Reading, Scanner, Trimmed
from abyssal._chat.tools import Offer, Tool

_SPACE = " \t\r\n"


@dataclass(frozen=True)
class JsonCalls:
    """A call is `begin before_name NAME after_name ARGUMENTS after_arguments end`."""

    trigger: str
    begin: str
    before_name: str
    after_name: str
    end: str
    closing: str
    separator_token: str
    after_arguments: str = ""
    between_calls: str = ""
    numbered: bool = False
    """The name is followed by a colon and the call's place in the conversation."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.trigger, self.begin, self.separator_token, self.end, self.closing

    def example(self, name: str, arguments: str) -> str:
        head = self.begin + self.before_name + name + self.after_name
        return head + arguments + self.after_arguments + self.end

    def read(self, scanner: Scanner, offer: Offer) -> Reading[bool]:
        for count in itertools.count(1):
            if (yield from scanner.until(self.begin, self.closing)) != self.begin:
                break
            head, marker = yield from scanner.word(self.after_name.strip(), self.end)
            name = self._name_in(head)
            if marker is None or not name:
                continue
            scanner.emit("call", name)
            if marker == self.end:
                scanner.emit("arguments", "{}")
            else:
                yield from self._read_arguments(scanner, offer.is_enforced)
            if count == offer.max_calls:
                return True
        return False

    def rule(self, grammar: Grammar, tools: Sequence[Tool], repeats: bool) -> str:
        call = grammar.either(self._call_rule(grammar, tool) for tool in tools)
        between = literal(self.between_calls) if self.between_calls else ""
        more = f"({between} {call})*" if repeats else ""
        return f"{call} {more} {literal(self.closing)}"

    def _name_in(self, head: str) -> str:
        name = head.strip().removeprefix(self.before_name)
        if self.numbered and ":" in name:
            name = name.rpartition(":")[0]
        return name.strip()

    def _read_arguments(self, scanner: Scanner, is_enforced: bool) -> Reading[None]:
        yield from scanner.skip(_SPACE)
        is_empty = yield from scanner.accept(self.end)
        if is_empty or (yield from scanner.accept(self.after_arguments.strip() + self.end)):
            scanner.emit("arguments", "{}")
            return
        # A JSON object ends in neither white space nor the backticks of a fence.
        into = Trimmed(functools.partial(scanner.emit, "arguments"), _SPACE + self.after_arguments)
        yield from (scanner.json_until if is_enforced else scanner.until)(self.end, into=into)

    def _call_rule(self, grammar: Grammar, tool: Tool) -> str:
        head = self.begin + self.before_name + tool.name
        if self.numbered:
            opening = f"{literal(head + ':')} /[0-9]{{1,5}}/ {literal(self.after_name)}"
        else:
            opening = literal(head + self.after_name)
        no_arguments = {"additionalProperties": False}
        schema = no_arguments if tool.parameters is None else tool.parameters
        grammar.budget.spend(schema)
        arguments = grammar.json({**schema, "type": "object"}, tool.strict)
        return f"{opening} {arguments} {literal(self.after_arguments + self.end)}"


_deepseek = functools.partial(
    JsonCalls,
    trigger="<｜tool▁calls▁begin｜>",
    begin="<｜tool▁call▁begin｜>",
    separator_token="<｜tool▁sep｜>",
    end="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)
R1 = _deepseek(
    before_name="function<｜tool▁sep｜>",
    after_name="\n```json\n",
    after_arguments="\n```",
    between_calls="\n",
)
V31 = _deepseek(before_name="", after_name="<｜tool▁sep｜>")
KIMI = JsonCalls(
    trigger="<|tool_calls_section_begin|>",
    begin="<|tool_call_begin|>",
    before_name="functions.",
    after_name="<|tool_call_argument_begin|>",
    separator_token="<|tool_call_argument_begin|>",
    end="<|tool_call_end|>",
    closing="<|tool_calls_section_end|>",
    numbered=True,
)
