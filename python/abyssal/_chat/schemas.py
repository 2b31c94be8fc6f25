"""What is read from a JSON schema, and what is changed in it, before it becomes a grammar."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from abyssal._arguments import wrong
from abyssal._errors import Error

Schema: TypeAlias = Mapping[str, Any]

SCHEMA_FAILURE = "the reply could not be held to its schema"

MAX_NESTING = 100
MAX_VALUES = 20_000
MAX_PROPERTIES = 5_000  # Of one object.
MAX_PATTERN = 2_000
MAX_PATTERNS = 20_000  # Characters in all. Compiling one takes time in the square of its length.
MAX_CHARACTERS = 2_000_000  # Of all the schemas of a request.

_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
_TYPE_OF_CLASS = {str: "string", int: "number", float: "number", bool: "boolean", list: "array"}
_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems")
_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LITERALS = ("const", "enum")
_NOT_RULES = {"$defs", "definitions", "$id", "title", "description", "default", "examples"}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
# These tie an object's properties to each other, or hold their names to a rule.
_JOINT_KEYWORDS = {"anyOf", "oneOf", "allOf", "not", "if", "$dynamicRef", *_LITERALS}
_JOINT_KEYWORDS |= {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_JOINT_KEYWORDS |= {"dependencies", "dependentRequired", "dependentSchemas"}
_JOINT_KEYWORDS |= {"unevaluatedProperties"}
_OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties", "$ref", "anyOf"}
_OPENING_KEYWORDS |= {"oneOf", "allOf"}

# Generators of schemas write the largest integer to mean no bound, and llguidance refuses it.
_NO_BOUND = dict.fromkeys(("maxLength", "maxItems", "maxProperties"), 2**16)
_NO_BOUND |= dict.fromkeys(
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), 2**53 - 1
)


class TooLargeError(Error):
    pass


class Budget:
    """Counts the schemas that go into a grammar, as compiling takes time and memory for each."""

    def __init__(self) -> None:
        self._left = MAX_CHARACTERS

    def spend(self, schema: object) -> None:
        self._left -= len(json.dumps(schema, ensure_ascii=False))
        if self._left < 0:
            raise TooLargeError(
                f"the schemas to enforce come to more than {MAX_CHARACTERS} characters"
            )


def check_size(name: str, schema: object) -> int:
    """Counts the values. llguidance recurses over them, and an overflow would end the process."""
    pending, values, pattern_total = [(schema, 1)], 0, 0
    while pending:
        value, depth = pending.pop()
        values += 1
        if depth > MAX_NESTING:
            raise Error(f"{name} is nested more than {MAX_NESTING} deep")
        if values > MAX_VALUES:
            raise Error(f"{name} has more than {MAX_VALUES} values")
        if isinstance(value, list | tuple):
            pending += [(item, depth + 1) for item in value]
        elif isinstance(value, Mapping):
            pending += [(item, depth + 1) for item in value.values()]
            if max(len(properties_of(value)), len(required_of(value))) > MAX_PROPERTIES:
                raise Error(f"{name} has an object of more than {MAX_PROPERTIES} properties")
            for pattern in _patterns(value):
                pattern_total += len(pattern)
                if len(pattern) > MAX_PATTERN or pattern_total > MAX_PATTERNS:
                    limits = f"{MAX_PATTERN} characters each and {MAX_PATTERNS} in all"
                    raise Error(f"the patterns of {name} are too long: the limits are {limits}")
    return values


def for_generation(schema: object, may_close: bool = True) -> object:
    """A copy without vacuous bounds, whose objects have only the properties that they name.

    A schema allows other properties by default, but nobody wants a model to invent them.
    """
    if not isinstance(schema, Mapping):
        return schema
    result = {key: value for key, value in schema.items() if not _is_vacuous(key, value)}
    result.pop("x-guidance", None)  # These are llguidance's options, which are ours to set.
    # Closed branches would contradict the properties that stand beside them.
    stay_open = _LISTS_OF_SCHEMAS if "properties" in schema else ()
    _with_parts(result, lambda part, key: for_generation(part, may_close and key not in stay_open))
    named = properties_of(schema)
    is_complete = named and all(name in named for name in required_of(schema))
    if may_close and is_complete and not _OPENING_KEYWORDS & schema.keys():
        result["additionalProperties"] = False
    return result


def without(schema: object, is_dropped: Callable[[str, object], bool]) -> object:
    """A copy without some keywords, wherever they are. It may admit more, and never less."""
    if not isinstance(schema, Mapping):
        return schema
    result = {key: value for key, value in schema.items() if not is_dropped(key, value)}
    if "patternProperties" in schema and "patternProperties" not in result:
        result["additionalProperties"] = True
    return _with_parts(result, lambda part, _: without(part, is_dropped))


def is_detail(key: str, _: object) -> bool:
    """Whether a keyword says more than which shape a value has."""
    shape = (*_ONE_SCHEMA, *_LISTS_OF_SCHEMAS, *_LITERALS, *_OBJECT_KEYWORDS, *_NOT_RULES)
    return key not in (*shape, "type", "$ref")


def _with_parts(schema: dict[str, Any], change: Callable[[object, str], object]) -> dict[str, Any]:
    """Changes each schema that it directly holds, given the keyword that holds it."""
    for key, value in schema.items():
        if key in _ONE_SCHEMA:
            schema[key] = change(value, key)
        elif key in _LISTS_OF_SCHEMAS and isinstance(value, list):
            schema[key] = [change(branch, key) for branch in value]
        elif key in _MAPS_OF_SCHEMAS and isinstance(value, Mapping):
            schema[key] = {name: change(each, key) for name, each in value.items()}
    return schema


def standalone(schema: object, root: Schema, budget: Budget) -> Schema:
    """A copy of a part of `root`, with what its references reach, and no more, as its `$defs`."""
    numbers: dict[str, int] = {}
    parts = [schema]

    def copy(value: object, key: str = "") -> object:
        if key in _LITERALS:
            return value
        if key == "$ref" and isinstance(value, str):
            if value not in numbers:
                numbers[value] = len(parts)
                parts.append(_target(value, root))
            return f"#/$defs/{numbers[value]}"
        if isinstance(value, list | tuple):
            return [copy(item) for item in value]
        if not isinstance(value, Mapping):
            return value
        if key in _MAPS_OF_SCHEMAS:
            return {name: copy(each) for name, each in value.items()}
        return {name: copy(each, name) for name, each in value.items() if name not in _NOT_RULES}

    copies = {}
    for number, part in enumerate(parts):  # The list grows meanwhile.
        copies[str(number)] = copy(part)
        budget.spend(copies[str(number)])
    first = copies.pop("0")
    return (first if isinstance(first, dict) else {}) | ({"$defs": copies} if copies else {})


def flattened(root: Schema, strict: bool) -> Schema:
    """The rules for each property of an object by itself, through references at its root.

    If `strict`, any other rule is refused.
    """
    result: dict[str, Any] = {}
    pending: list[object] = [root]
    followed = set()
    while pending:
        if not isinstance(schema := pending.pop(), Mapping):
            continue
        own = {key: schema[key] for key in _OBJECT_KEYWORDS & schema.keys()}
        others = {
            key for key in _JOINT_KEYWORDS & schema.keys() if not _is_vacuous(key, schema[key])
        }
        if isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            others.remove("allOf")
            pending += parts
        if isinstance(reference := schema.get("$ref"), str):
            if reference in followed:
                others.add("a $ref to itself")
            else:
                followed.add(reference)
                pending.append((_target if strict else _resolve)(reference, root))
        if own and result:
            others.add("properties both beside and behind a $ref or allOf")
        if strict and others:
            raise Error(
                f"the model writes each argument apart, so the root cannot have {min(others)}"
            )
        result = own | result
    return result


def properties_of(schema: Schema) -> Mapping[str, object]:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def schema_of(key: str, flat: Schema) -> object:
    return properties_of(flat).get(key, flat.get("additionalProperties"))


def required_of(schema: Schema) -> list[str]:
    required = schema.get("required")
    return (
        [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    )


def alternatives(root: Schema) -> list[Schema]:
    """As `flattened`, but one for each branch of a union at the root."""
    flat = flattened(root, strict=False)
    if "anyOf" not in root and "oneOf" not in root:
        return [flat]
    return [
        {
            **flat,
            **branch,
            "properties": {**properties_of(flat), **properties_of(branch)},
            "required": required_of(flat) + required_of(branch),
        }
        for branch in branches_of(root, root)
    ] or [flat]


def types_of(schema: object, root: Schema) -> set[str]:
    """The JSON types that `schema` admits, with integers counted as numbers."""
    types = _types_of_branches(schema, root)
    if isinstance(schema, Mapping):
        parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
        for part in [{"type": schema.get("type")}, *parts]:
            types = types & _types_of_branches(part, root) or types
    return types


def _types_of_branches(schema: object, root: Schema) -> set[str]:
    types: set[str] = set()
    for branch in branches_of(schema, root):
        declared = branch.get("type")
        if (values := values_of(branch)) is not None:
            types |= set(map(type_of, values))
        elif isinstance(declared, str | list):
            names = [declared] if isinstance(declared, str) else map(str, declared)
            types |= {"number" if name == "integer" else name for name in names}
        else:
            types |= _TYPES
    return types & _TYPES or set(_TYPES)


def type_of(value: object) -> str:
    return "null" if value is None else _TYPE_OF_CLASS.get(type(value), "object")


def values_of(schema: Schema) -> list[object] | None:
    """The only values that it admits, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def branches_of(schema: object, root: Schema) -> Iterator[Schema]:
    """The alternatives that `schema` offers, through references and unions."""
    pending, followed = [schema], set()
    while pending:
        branch = pending.pop()
        if not isinstance(branch, Mapping):
            yield {}
        elif isinstance(reference := branch.get("$ref"), str):
            if reference not in followed:
                followed.add(reference)
                pending.append(_resolve(reference, root))
        elif isinstance(union := branch.get("anyOf", branch.get("oneOf")), list):
            pending += union
        elif isinstance(parts := branch.get("allOf"), list) and len(parts) == 1:
            pending += parts
        else:
            yield branch


def _resolve(reference: str, root: Schema) -> object:
    """None unless it is a pointer to something in `root`."""
    start, *steps = unquote(reference).split("/")
    target: object = root if start == "#" else None
    for step in steps:
        if isinstance(target, list) and step.isdecimal() and len(step) < 10:
            target = target[int(step)] if int(step) < len(target) else None
        else:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _target(reference: str, root: Schema) -> object:
    if (target := _resolve(reference, root)) is None:
        raise wrong("each $ref", "a pointer to a part of the schema", reference)
    return target


def _patterns(schema: Schema) -> list[str]:
    keyed = schema.get("patternProperties")
    candidates = [schema.get("pattern"), *(keyed if isinstance(keyed, Mapping) else ())]
    return [pattern for pattern in candidates if isinstance(pattern, str)]


def _is_vacuous(key: str, value: object) -> bool:
    if (key, value) in (("minProperties", 0), ("propertyNames", {"type": "string"})):
        return True
    if key not in _NO_BOUND or not isinstance(value, int | float):
        return False
    return (-value if key.lower().endswith("minimum") else value) >= _NO_BOUND[key]
