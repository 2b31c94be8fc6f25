"""What a call's arguments mean, by its tool's schema. Where that is in doubt, it is no call."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from abyssal._chat import schemas
from abyssal._chat.tools import Offer, Tool

Readings: TypeAlias = Sequence[tuple[str, str]]
"""What a value may mean, likeliest first: each a JSON type, and JSON."""
Arguments: TypeAlias = Sequence[tuple[str, Readings]]

_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|(?<=[^\s,:\[{])\s*+,(?=\s*+[}\]])', re.S)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ID_WITHOUT_NAME = re.compile(r"(?:functions[._:]|call[_-])?[0-9]+")


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


def settle(name: str, arguments: Arguments, offer: Offer, source: str | None = None) -> Call | None:
    """The call, if it names an offered tool and fits the top level of that tool's schema.

    `source` is the arguments' own JSON. It stands unless a value had to change its type.
    """
    tool = offer.tools.get(name) or offer.tools.get(name.removeprefix("functions."))
    if tool is None and _ID_WITHOUT_NAME.fullmatch(name):
        takers = [tool for tool in offer.tools.values() if _takes(tool, arguments)]
        tool = takers[0] if len(takers) == 1 else None
    if tool is None or (values := _values(tool, arguments)) is None:
        return None
    if source is None or any(values[key] != readings[0][1] for key, readings in arguments):
        source = "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in values.items()) + "}"
    return Call(tool.name, source)


def arguments_in(value: object) -> Arguments | None:
    """Of a JSON object, or of a string that holds one."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value, _ = mended_json(value)
    if not isinstance(value, dict):
        return None
    return [(key, _readings_of(item)) for key, item in value.items()]


def as_string(text: str) -> Readings:
    return [("string", to_json(text))]


def as_json(text: str) -> Readings:
    """Empty if it is not JSON."""
    try:
        value, source = mended_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return []
    return [(schemas.type_of(value), source)]


def as_other_than_string(text: str) -> Readings:
    return [reading for reading in as_json(text) if reading[0] != "string"]


def json_at(text: str, at: int) -> tuple[Any, int]:
    """The value that starts there, and its end. It raises `ValueError`."""
    return _decode(_STRICT, text, at)


def mended_json(text: str) -> tuple[Any, str]:
    """The value, and valid JSON for it. Raw control characters and trailing commas may pass."""
    text = text.strip()
    with contextlib.suppress(ValueError):
        value, end = json_at(text, 0)
        if end == len(text):
            return value, text
    text = _TRAILING_COMMA.sub(r"\1", text)
    value, end = _decode(_LAX, text, 0)
    if end < len(text):
        raise ValueError("more follows the value")
    return value, to_json(value)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _decode(decoder: json.JSONDecoder, text: str, at: int) -> tuple[Any, int]:
    try:
        value, end = decoder.raw_decode(text, at)
        to_json(value).encode()  # No client could take a NaN or half a surrogate pair.
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value, end


def _one_value_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs) and any(merged[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return merged


_STRICT = json.JSONDecoder(object_pairs_hook=_one_value_each)
_LAX = json.JSONDecoder(object_pairs_hook=_one_value_each, strict=False)


def _readings_of(value: object) -> Readings:
    own = [(schemas.type_of(value), to_json(value))]
    if isinstance(value, str):
        return [*own, *as_other_than_string(value)]
    return [*own, *as_string(str(value))] if type(value) is int else own


def _values(tool: Tool, arguments: Arguments) -> dict[str, str] | None:
    """By the first alternative of its schema that they fit, and best one that names them all."""
    root = tool.parameters or {}
    forms = sorted(schemas.alternatives(root), key=lambda flat: not _names_all(flat, arguments))
    fits = (_values_in(flat, root, arguments) for flat in forms)
    return next((values for values in fits if values is not None), None)


def _values_in(
    flat: schemas.Schema, root: schemas.Schema, arguments: Arguments
) -> dict[str, str] | None:
    required = set(schemas.required_of(flat))
    values: dict[str, str] = {}
    for key, readings in arguments:
        schema = schemas.schema_of(key, flat)
        if schema is False and "patternProperties" not in root:
            return None
        own = schema if isinstance(schema, Mapping) else {}
        types = schemas.types_of(schema, root) | ({"null"} if own.get("nullable") else set())
        fitting = [value for kind, value in readings if kind in types]
        if own.get("type") == "integer":
            fitting = [
                value
                for value in fitting
                if not isinstance(n := json.loads(value), float) or n.is_integer()
            ]
        if key not in required:  # Models write null for an argument that they leave out.
            fitting += [value for kind, value in readings if kind == "null"]
        if not fitting or values.setdefault(key, fitting[0]) != fitting[0]:
            return None
    return values if required <= values.keys() else None


def _names_all(flat: schemas.Schema, arguments: Arguments) -> bool:
    return all(key in schemas.properties_of(flat) for key, _ in arguments)


def _takes(tool: Tool, arguments: Arguments) -> bool:
    forms = schemas.alternatives(tool.parameters or {})
    return (
        any(_names_all(flat, arguments) for flat in forms) and _values(tool, arguments) is not None
    )
