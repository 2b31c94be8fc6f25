"""Finds where a JSON text breaks a schema."""

import contextlib
import decimal
import json
import re
import signal
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import regex

decimal.getcontext().prec = 1000  # For the remainder of any number that a float can hold.
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\$")
_AS_IN_ECMASCRIPT = {"$": r"\Z", r"\d": "[0-9]"}


def answer(request: str) -> dict[str, str | None]:
    """The first `fault` in words, or null. Nothing, if the seconds that it was given run out."""
    schema, text, seconds = json.loads(request, parse_float=_exact)
    signal.signal(signal.SIGVTALRM, _time_out)
    with contextlib.suppress(TimeoutError):
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, float(seconds))
            return {"fault": _fault(schema, text)}
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return {}


def _time_out(*_: object) -> None:
    raise TimeoutError


def _fault(schema: dict[str, Any], text: str) -> str | None:
    try:
        value = json.loads(text, parse_float=_exact)
    except ValueError:
        return "it is not whole JSON"
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    checks = {**draft.VALIDATORS, "pattern": _pattern}
    keywords = {name: _unless_malformed(name, check) for name, check in checks.items()}
    kind = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
    # With `$schema`, a reference to the root would go back to the draft's own keywords.
    schema.pop("$schema", None)
    # An empty registry keeps a reference from being fetched.
    validator = kind(schema, registry=referencing.Registry(), format_checker=draft.FORMAT_CHECKER)
    fault = next(validator.iter_errors(value), None)
    return None if fault is None else f"{fault.json_path[:100]}: {fault.message[:200]}"


def _exact(number: str) -> int | decimal.Decimal:
    """In binary, 0.3 is no multiple of 0.1."""
    value = decimal.Decimal(number)
    return int(value) if value == value.to_integral_value() else value


def _unless_malformed(name: str, check: Any) -> Any:
    """A keyword that has no meaning can't be broken, and the others still count."""
    faults = (TypeError, AttributeError, ArithmeticError, re.error, regex.error)
    unknowns = (jsonschema.exceptions.UnknownType, referencing.exceptions.Unresolvable)

    def checked(validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
        # These two are OpenAPI's.
        is_excused = value is None and schema.get("nullable") is True
        if not is_excused and not (name.startswith("exclusive") and isinstance(rule, bool)):
            with contextlib.suppress(*faults, *unknowns):
                yield from check(validator, rule, value, schema) or ()

    return checked


def _pattern(_: Any, pattern: str, value: object, __: Any) -> Iterator[jsonschema.ValidationError]:
    """Python's own `re` lacks the classes of Unicode, which schemas may use."""
    exact = _PATTERN_PART.sub(lambda part: _AS_IN_ECMASCRIPT.get(part[0], part[0]), pattern)
    if isinstance(value, str) and not regex.search(exact, value):
        yield jsonschema.ValidationError(f"{value[:100]!r} does not match {pattern!r}")
