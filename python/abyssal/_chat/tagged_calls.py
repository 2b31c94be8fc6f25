"""The syntaxes that write each argument in tags of its own: DeepSeek's DSML, and GLM's.

A string stands unescaped between its tags, and any other value as JSON.
"""

import abc
import contextlib
import re
from collections.abc import Callable, Sequence

from abyssal._arguments import wrong
from abyssal._chat import schemas
from abyssal._chat.arguments import (
    Call,
    Readings,
    as_json,
    as_other_than_string,
    as_string,
    json_at,
    settle,
)
from abyssal._chat.grammar import Grammar, literal
from abyssal._chat.json_calls import call_of, json_body
from abyssal._chat.syntax import GAP, NAME, Written, after_closing, after_space
from abyssal._chat.tools import Tool
from abyssal._text import v4_format, v32_format, v41_format
from abyssal._text.dsml import Elements
from abyssal._text.tags import MARKUP

_ANY_KEY = '/[^"<>\\n]{1,256}/'


class _Tagged(abc.ABC):
    head: re.Pattern[str]
    _END: str
    _CLOSING = ""
    _VALUE_END: str
    _ARGUMENT: re.Pattern[str]
    """All that comes before a value."""
    _VALUE_START: str
    """A pattern for enough of that to know it when it is damaged."""
    _AFTER_VALUE: re.Pattern[str]
    """What shows that a closing tag is not a part of the value."""

    def __init__(self) -> None:
        self._value_tags = re.compile(f"(?P<start>{self._VALUE_START})|{self._VALUE_END}")

    def read(self, written: Written, head: re.Match[str]) -> tuple[Call | None, int]:
        text, offer = written.text, written.offer
        closing = self._closing_of(text)
        at = after_space(text, head.end())
        if head[0].endswith("/>"):
            call, end = settle(head["name"], [], offer), at
        elif text.startswith("{", at):
            body, end = json_body(written, at, self._END, self.head, closing)
            call = call_of(head["name"], *body, offer) if body else None
        else:
            call, end = self._read_arguments(written, head["name"], at)
        return call, after_closing(text, end, closing) if call else end

    def casts_doubt(self, text: str) -> bool:
        return self._VALUE_END in text

    def _closing_of(self, text: str) -> str:
        """The tag that closes the group of calls with which `text` starts."""
        return self._CLOSING

    def _read_arguments(self, written: Written, name: str, at: int) -> tuple[Call | None, int]:
        text, arguments = written.text, []
        while opening := self._ARGUMENT.match(text, at):
            if (end := self._value_end(written, opening.end())) is None:
                return None, len(text)
            arguments.append((opening["key"], self._readings(opening, text[opening.end() : end])))
            at = after_space(text, end + len(self._VALUE_END))
        if text.startswith(self._END, at):
            return settle(name, arguments, written.offer), at + len(self._END)
        # The tag may be missing where the model has gone on to something else, or has stopped.
        is_closed = (closing := self._closing_of(text)) and text.startswith(closing, at)
        has_stopped = arguments and at == len(text) and not written.is_cut
        if is_closed or has_stopped or self.head.match(text, at):
            return settle(name, arguments, written.offer), at
        return None, len(text)

    def _value_end(self, written: Written, at: int) -> int | None:
        """A value may mention its closing tag, and may hold whole examples of calls."""
        text = written.text
        if text.startswith(("[", "{"), at):
            with contextlib.suppress(ValueError):
                end = json_at(text, at)[1]
                if self._VALUE_END in text[at:end] and text.startswith(self._VALUE_END, end):
                    at = end
        depth = 0
        for tag in self._value_tags.finditer(text, at):
            if tag["start"]:
                depth += not written.is_enforced
            elif depth > 0:
                depth -= 1
            elif written.is_enforced or self._AFTER_VALUE.match(text, tag.end()):
                return tag.start()
        return None

    @abc.abstractmethod
    def _readings(self, opening: re.Match[str], value: str) -> Readings: ...


class Dsml(_Tagged):
    # No other text has the markup token, so the calls are known to come as early as can be.
    trigger = f"<{MARKUP}"
    markers = (MARKUP,)
    openers = (trigger,)
    _AFTER_VALUE = re.compile(rf"\n|\s*(?:</?{MARKUP}|\Z)")
    _BLOCK = re.compile(rf"<({MARKUP}(?:function_|tool_| )calls)>")

    def __init__(self, elements: Elements) -> None:
        calls, invoke, parameter = elements.calls, elements.invoke, elements.parameter
        self.head = re.compile(rf'(?:<{MARKUP} ?\w{{1,32}}>{GAP})?<{invoke} name="{NAME}"{GAP}/?>')
        self._OPENING, self._CLOSING = f"<{calls}>", f"</{calls}>"
        self._BEGIN, self._END = f'<{invoke} name="', f"</{invoke}>"
        self._KEY, self._VALUE_END = f'<{parameter} name="', f"</{parameter}>"
        self._ARGUMENT = re.compile(
            rf'{self._KEY}(?P<key>[^"<>\n]*)"(?: string="(?P<string>true|false)")? ?>'
        )
        self._VALUE_START = rf'{parameter} name="[^<>]{{0,300}}>|" string="(?:true|false)">'
        super().__init__()

    def example(self, name: str, key: str, value: str) -> str:
        argument = f'{self._KEY}{key}" string="true">{value}{self._VALUE_END}'
        return f'{self._OPENING}{self._BEGIN}{name}">{argument}{self._END}'

    def _closing_of(self, text: str) -> str:
        """A model may fall back on the block of another version."""
        block = self._BLOCK.match(text)
        return f"</{block[1]}>" if block else self._CLOSING

    def _readings(self, opening: re.Match[str], value: str) -> Readings:
        if opening["string"] == "true":
            return [*as_string(value), *as_other_than_string(value)]
        if opening["string"] is None:
            return [*as_other_than_string(value), *as_string(value)]
        # It is declared to be JSON, but a number or a bare word may be meant for a string.
        is_structure = value.strip() == "null" or value.lstrip().startswith(("[", "{", '"'))
        return as_json(value) if is_structure else [*as_json(value), *as_string(value)]

    def rule(self, grammar: Grammar, tools: Sequence[Tool], repeats: bool) -> str:
        def call_rule(tool: Tool) -> str:
            head = literal(f'{self._BEGIN}{tool.name}">\n')
            arguments = _arguments_rule(grammar, tool, self._argument_rule)
            if not _needs_arguments(tool):  # One of DeepSeek's encoders then leaves a blank line.
                blank = literal("\n")
                arguments = f"({arguments} | {blank})" if arguments else f"{blank}?"
            return f"{head} {arguments} " + literal(self._END + "\n")

        calls = grammar.either(map(call_rule, tools)) + ("+" if repeats else "")
        opening = literal(self._OPENING.removeprefix(self.trigger) + "\n")
        return " ".join([opening, calls, literal(self._CLOSING)])

    def _argument_rule(self, value: "_Value") -> str:
        forms = {"true": value.as_text(self._VALUE_END), "false": value.as_json(self._VALUE_END)}
        alternatives = (
            value.key_between(self._KEY, f'" string="{is_string}">') + f" {rule} " + literal("\n")
            for is_string, rule in forms.items()
            if rule
        )
        return " | ".join(alternatives)


class Glm(_Tagged):
    trigger = "<tool_call>"
    _END = "</tool_call>"
    _KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    markers = (trigger, _END, _KEY, _KEY_END, _VALUE, _VALUE_END)
    openers = (trigger,)
    head = re.compile(rf"{trigger}{GAP}{NAME}{GAP}(?={_KEY}|{_END}|{{)")

    _ARGUMENT = re.compile(rf"{_KEY}\s*+(?P<key>[^<>\n]{{0,256}}?)\s*+{_KEY_END}\s*{_VALUE}")
    _VALUE_START = rf"{_KEY_END}\s*{_VALUE}"
    _AFTER_VALUE = re.compile(rf"\s*(?:{_KEY}|{_END}|{trigger}|\Z)")

    def example(self, name: str, key: str, value: str) -> str:
        argument = f"{self._KEY}{key}{self._KEY_END}{self._VALUE}{value}{self._VALUE_END}"
        return f"{self.trigger}{name}{argument}{self._END}"

    def _readings(self, opening: re.Match[str], value: str) -> Readings:
        # Only the schema tells the string "1" from the number.
        return [*as_other_than_string(value), *as_string(value)]

    def rule(self, grammar: Grammar, tools: Sequence[Tool], repeats: bool) -> str:
        def call_rule(tool: Tool) -> str:
            arguments = _arguments_rule(grammar, tool, self._argument_rule)
            return f"{literal(tool.name)} {arguments} {literal(self._END)}"

        call = grammar.either(map(call_rule, tools))
        return f"{call} ({literal(self.trigger)} {call})*" if repeats else call

    def _argument_rule(self, value: "_Value") -> str:
        key = value.key_between(self._KEY, self._KEY_END + self._VALUE)
        text = value.as_text(self._VALUE_END)
        if value.is_free_text:  # That covers any JSON too.
            return f"{key} {text}"
        return f"{key} ({' | '.join(filter(None, [text, value.as_json(self._VALUE_END)]))})"


DSML_V32 = Dsml(v32_format.ELEMENTS)
DSML_V4 = Dsml(v4_format.ELEMENTS)
DSML_V41 = Dsml(v41_format.ELEMENTS)
GLM = Glm()


class _Value:
    """The ways to write one argument. A `key` that is a list stands for any key not in it."""

    def __init__(self, grammar: Grammar, tool: Tool, key: str | list[str], schema: object) -> None:
        if schema is False:
            raise wrong("a required argument", "one that the schema allows", key)
        self._grammar = grammar
        self._tool = tool
        self._key = key
        self._schema = whole = schemas.standalone(schema, tool.parameters or {}, grammar.budget)
        self._types = schemas.types_of(whole, whole)
        listings = _strings_of(whole, whole)
        self.is_free_text = None in listings
        self._choices = [v for listed in listings for v in listed or () if isinstance(v, str)]

    def key_between(self, before: str, after: str) -> str:
        if isinstance(self._key, str):
            return literal(before + self._key + after)
        others = f" & ~({' | '.join(map(literal, self._key))})" if self._key else ""
        # In one piece, since the lexer does not go back from a named key that starts alike.
        return self._grammar.terminal(f"{literal(before)} ({_ANY_KEY}{others}) {literal(after)}")

    def as_text(self, end: str) -> str | None:
        if self.is_free_text:
            return self._grammar.through(end)
        choices = [literal(choice + end) for choice in self._choices]
        return self._grammar.either(choices) if choices else None

    def as_json(self, end: str) -> str | None:
        if self._types == {"string"}:
            return None
        schema = dict(self._schema)
        if "string" in self._types:  # Strings are written as text, and never in quotes.
            declared = schema.get("type")
            listed = declared if isinstance(declared, list) else sorted(self._types)
            schema["type"] = [name for name in listed if name != "string"]
        return f"{self._grammar.json(schema, self._tool.strict)} {literal(end)}"


def _arguments_rule(grammar: Grammar, tool: Tool, write: Callable[[_Value], str]) -> str:
    """The arguments in the schema's order, and then any others. Empty if the tool takes none."""
    if tool.parameters is None:
        return ""
    flat = schemas.flattened(tool.parameters, tool.strict)
    required = dict.fromkeys(schemas.required_of(flat))
    named = [*{**schemas.properties_of(flat), **required}]
    rules = [
        grammar.rule(write(_Value(grammar, tool, key, schema))) + ("" if key in required else "?")
        for key in named
        if (schema := schemas.schema_of(key, flat)) is not False or key in required
    ]
    others = flat.get("additionalProperties", not named and "properties" not in flat)
    if others is not False:
        rules.append(grammar.rule(write(_Value(grammar, tool, named, others))) + "*")
    return " ".join(rules)


def _needs_arguments(tool: Tool) -> bool:
    return bool(schemas.required_of(schemas.flattened(tool.parameters or {}, tool.strict)))


def _strings_of(schema: object, root: schemas.Schema) -> list[list[object] | None]:
    """For each alternative that admits strings, the values that it lists. None stands for any."""
    return [
        schemas.values_of(branch)
        for branch in schemas.branches_of(schema, root)
        if "string" in schemas.types_of(branch, root)
    ]
