"""The syntaxes that write a call's arguments as JSON: those of R1, V3.1, Kimi K2 and Qwen."""

import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from abyssal._chat.arguments import Call, arguments_in, json_at, mended_json, settle, to_json
from abyssal._chat.grammar import Grammar, literal
from abyssal._chat.syntax import GAP, NAME, Written, after_closing, after_space
from abyssal._chat.tools import Offer, Tool

_FENCE = re.compile(r"\s*(?:```(?:json)?\s*)?")
_SURPLUS = re.compile(r"[\s}]*(?:```\s*)?")  # After a whole object, more braces can mean nothing.


@dataclass(frozen=True)
class JsonCalls:
    """A call is `begin before_name NAME after_name ARGUMENTS after_arguments end`."""

    trigger: str
    begin: str
    before_name: str
    after_name: str
    end: str
    closing: str
    markers: tuple[str, ...]
    openers: tuple[str, ...]
    head: re.Pattern[str]
    after_arguments: str = ""
    between_calls: str = ""
    numbered: bool = False
    """The name is followed by a colon and the call's number."""

    def write(self, name: str, arguments: str) -> str:
        head = self.begin + self.before_name + name + (":0" if self.numbered else "")
        return head + self.after_name + arguments + self.after_arguments + self.end

    def example(self, name: str, key: str, value: str) -> str:
        return self.write(name, to_json({key: value}))

    def read(self, written: Written, head: re.Match[str]) -> tuple[Call | None, int]:
        body, end = json_body(written, head.end(), self.end, self.head, self.closing)
        if body is not None and (call := self._call(head, *body, written.offer)):
            return call, after_closing(written.text, end, self.closing)
        return None, end

    def casts_doubt(self, text: str) -> bool:
        return False  # JSON shows its own end.

    def rule(self, grammar: Grammar, tools: Sequence[Tool], repeats: bool) -> str:
        call = grammar.either(self._call_rule(grammar, tool) for tool in tools)
        between = literal(self.between_calls) if self.between_calls else ""
        more = f"({between} {call})*" if repeats else ""
        return f"{call} {more} {literal(self.closing) if self.closing else ''}"

    def _call(self, head: re.Match[str], value: object, source: str, offer: Offer) -> Call | None:
        name = head["name"]
        if self.numbered and name.removeprefix(self.before_name) not in offer.tools:
            name = re.sub(r"(?<=.):[0-9]*$", "", name)
        return call_of(name, value, source, offer)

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


class _WholeJsonCalls(JsonCalls):
    """The name is in the JSON too."""

    def _call(self, head: re.Match[str], value: object, source: str, offer: Offer) -> Call | None:
        match value:
            case {"name": str(name), **rest}:
                if rest.get("type") == "function":
                    del rest["type"]
                if not rest:
                    return call_of(name, {}, None, offer)
                if (keys := rest.keys() - {"id"}) in ({"arguments"}, {"parameters"}):
                    return call_of(name, rest[keys.pop()], None, offer)
        return None


def call_of(name: str, value: object, source: str | None, offer: Offer) -> Call | None:
    if (arguments := arguments_in(value)) is None:
        return None
    return settle(name, arguments, offer, source if isinstance(value, dict) else None)


def json_body(
    written: Written, at: int, end_tag: str, head: re.Pattern[str], closing: str
) -> tuple[tuple[object, str] | None, int]:
    """The value before a call's `end_tag` with its JSON, or None, and where the call ends."""
    text = written.text
    start = _past(_FENCE, text, at)
    with contextlib.suppress(ValueError):
        value, stop = json_at(text, start)
        rest = _past(_SURPLUS, text, stop)
        end = after_closing(text, rest, end_tag)
        lacks_tag = head.match(text, rest) or (closing and text.startswith(closing, rest))
        if end > rest or end == len(text) or lacks_tag:
            return (value, text[start:stop]), end
    stop = text.find(end_tag, start)
    if stop < 0:
        return None, len(text)
    end = after_space(text, stop + len(end_tag))
    with contextlib.suppress(ValueError):
        return mended_json(text[start:stop].rstrip().removesuffix("```").strip() or "{}"), end
    # In a string that was cut short, the tag may be mere text.
    return None, len(text) if written.is_cut else stop + len(end_tag)


def _past(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


# The Qwen distils have no tokens for DeepSeek's tags, and misspell the first.
_MISSPELT_TRIGGER = r"<｜tool(?:▁| |\\?_)calls(?:(?:▁| |\\?_)begin)?｜>"
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_TRIGGER, _CLOSING = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_deepseek = functools.partial(
    JsonCalls,
    trigger=_TRIGGER,
    begin=_BEGIN,
    end=_END,
    closing=_CLOSING,
    markers=(_TRIGGER, _BEGIN, _SEPARATOR, _END, _CLOSING),
    openers=("<｜tool",),
    # Models of either generation slip into the other's form.
    head=re.compile(
        rf"(?:{_MISSPELT_TRIGGER}{GAP}(?:{_BEGIN})?|{_BEGIN}){GAP}(?:function{_SEPARATOR}{GAP})?"
        rf"{NAME}(?:{GAP}(?:{_SEPARATOR}|(?=```|{_END}))|(?=\s{GAP}{{))"
    ),
)
R1 = _deepseek(
    before_name=f"function{_SEPARATOR}",
    after_name="\n```json\n",
    after_arguments="\n```",
    between_calls="\n",
)
V31 = _deepseek(before_name="", after_name=_SEPARATOR)

_KIMI_TAGS = (
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)
KIMI = JsonCalls(
    trigger=_KIMI_TAGS[0],
    begin=_KIMI_TAGS[1],
    before_name="functions.",
    after_name=_KIMI_TAGS[2],
    end=_KIMI_TAGS[3],
    closing=_KIMI_TAGS[4],
    markers=_KIMI_TAGS,
    openers=("<|tool_call",),
    head=re.compile(
        rf"(?:<\|tool_calls?_section_begin\|>{GAP})?<\|tool_call_begin\|>{GAP}{NAME}{GAP}"
        r"(?:<\|tool_call_argument_begin\|>|(?=\{|<\|tool_call_end\|>))"
    ),
    numbered=True,
)
QWEN = _WholeJsonCalls(
    trigger="<tool_call>",
    begin="\n",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n",
    end="</tool_call>",
    between_calls="\n<tool_call>",
    closing="",
    markers=("<tool_call>", "</tool_call>"),
    openers=("<tool_call>",),
    head=re.compile(rf"<tool_call>(?={GAP}(?:```(?:json)?{GAP})?{{)"),
)
