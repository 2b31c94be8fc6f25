"""The syntaxes that write each argument in tags of its own: V3.2's DSML, and GLM's.

A string stands unescaped between its tags, and any other value as JSON.
"""

import itertools
import json
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

from abyssal._arguments import wrong
from abyssal._chat import schemas
from abyssal._chat.grammar import Grammar, literal
from abyssal._chat.scanner import Reading, Scanner
from abyssal._chat.tools import Offer, Tool
from abyssal._text.v32_format import MARKUP

_ANY_KEY = '/[^"<>\\n]{1,256}/'


class Dsml:
    # No other text has the markup token, so the calls are known to come as early as can be.
    trigger = f"<{MARKUP}"
    markers = (MARKUP,)

    _BEGIN, _END = f'<{MARKUP}invoke name="', f"</{MARKUP}invoke>"
    _KEY, _VALUE_END = f'<{MARKUP}parameter name="', f"</{MARKUP}parameter>"
    _CLOSING = f"</{MARKUP}function_calls>"

    def read(self, scanner: Scanner, offer: Offer) -> Reading[bool]:
        scanner.unread = self.trigger + scanner.unread  # A model may leave out the outer tag.
        for count in itertools.count(1):
            if (yield from scanner.until(self._BEGIN, self._CLOSING)) != self._BEGIN:
                break
            name, marker = yield from scanner.word('"')
            if marker is None or not name:
                continue
            call = _Call(scanner, name)
            while (marker := (yield from scanner.until(self._KEY, self._END))) == self._KEY:
                key, _ = yield from scanner.word('"')
                attributes, _ = yield from scanner.word(">")
                types = ("string",) if '"false"' not in attributes else None
                yield from call.read_argument(key, types, self._VALUE_END, offer.is_enforced)
            if marker is not None:
                call.close()
            if count == offer.max_calls:
                return True
        return False

    def rule(self, grammar: Grammar, tools: Sequence[Tool], repeats: bool) -> str:
        def call_rule(tool: Tool) -> str:
            head = literal(f'{self._BEGIN}{tool.name}">\n')
            arguments = _arguments_rule(grammar, tool, self._argument_rule) or literal("\n") + "?"
            return f"{head} {arguments} " + literal(self._END + "\n")

        calls = grammar.either(map(call_rule, tools)) + ("+" if repeats else "")
        return " ".join([literal("function_calls>\n"), calls, literal(self._CLOSING)])

    def _argument_rule(self, value: "_Value") -> str:
        forms = {"true": value.as_text(self._VALUE_END), "false": value.as_json(self._VALUE_END)}
        alternatives = (
            value.key_between(self._KEY, f'" string="{is_string}">') + f" {rule} " + literal("\n")
            for is_string, rule in forms.items()
            if rule
        )
        return " | ".join(alternatives)


class Glm:
    trigger = "<tool_call>"
    _END = "</tool_call>"
    _KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    markers = (trigger, _END, _KEY, _KEY_END, _VALUE, _VALUE_END)

    def read(self, scanner: Scanner, offer: Offer) -> Reading[bool]:
        head, marker = yield from scanner.word(self._KEY, self._END)
        name = head.strip()
        if marker is None or not name:
            return False
        call = _Call(scanner, name)
        root = (offer.tools[name].parameters if name in offer.tools else None) or {}
        flat = schemas.flattened(root, strict=False)
        while marker == self._KEY:
            key, _ = yield from scanner.word(self._KEY_END)
            yield from scanner.until(self._VALUE)
            # Only the schema tells the string "1" from the number.
            schema = _schema_of(key, flat)
            types = schemas.types_of(schema, root)
            is_enforced = offer.is_enforced and None not in _strings_of(schema, root)
            yield from call.read_argument(key, types, self._VALUE_END, is_enforced)
            marker = yield from scanner.until(self._KEY, self._END)
        if marker is not None:
            call.close()
        return offer.max_calls == 1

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


DSML, GLM = Dsml(), Glm()


class _Call:
    """Emits a call, with its arguments turned into JSON as they come."""

    def __init__(self, scanner: Scanner, name: str) -> None:
        self._scanner = scanner
        self._separator = ""
        scanner.emit("call", name)
        self._emit("{")

    def read_argument(
        self, key: str, types: Collection[str] | None, end: str, is_enforced: bool
    ) -> Reading[None]:
        """`types` are those that the value may have, or None if it is known to be JSON.

        If `is_enforced`, what starts like an array or an object is a valid one.
        """
        if self._scanner.spent:
            return
        self._emit(f"{self._separator}{_to_json(key)}: ")
        self._separator = ", "
        if types is not None and set(types) == {"string"}:
            self._emit('"')
            if (yield from self._scanner.until(end, into=self._emit_escaped)):
                self._emit('"')
            return
        scanner = self._scanner
        yield from scanner.skip("")  # Waits for the first character.
        is_json = is_enforced and scanner.unread.startswith(("[", "{"))
        pieces: list[str] = []
        if (yield from (scanner.json_until if is_json else scanner.until)(end, into=pieces.append)):
            self._emit(_typed("".join(pieces), types))

    def close(self) -> None:
        self._emit("}")

    def _emit(self, text: str) -> None:
        self._scanner.emit("arguments", text)

    def _emit_escaped(self, text: str) -> None:
        self._emit(_to_json(text)[1:-1])


def _typed(written: str, types: Collection[str] | None) -> str:
    """JSON for a value. What is not JSON of an admitted type is a string."""
    try:
        kind = schemas.type_of(json.loads(written, parse_constant=_refuse_constant))
    except (ValueError, RecursionError):
        return _to_json(written)
    if types is not None and "string" in types and (kind == "string" or kind not in types):
        return _to_json(written)
    return written.strip()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _to_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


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
        if (schema := _schema_of(key, flat)) is not False or key in required
    ]
    others = flat.get("additionalProperties", not named and "properties" not in flat)
    if others is not False:
        rules.append(grammar.rule(write(_Value(grammar, tool, named, others))) + "*")
    return " ".join(rules)


def _schema_of(key: str, flat: schemas.Schema) -> object:
    return schemas.properties_of(flat).get(key, flat.get("additionalProperties"))


def _strings_of(schema: object, root: schemas.Schema) -> list[list[object] | None]:
    """For each alternative that admits strings, the values that it lists. None stands for any."""
    return [
        schemas.values_of(branch)
        for branch in schemas.branches_of(schema, root)
        if "string" in schemas.types_of(branch, root)
    ]
