"""Checks that a caller's values fit the C++ types. Which values make sense is for C++ to say."""

import contextlib
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from typing import TypeVar

from abyssal._errors import Error

_Value = TypeVar("_Value")

INT32_MAX = 2**31 - 1
_FLOAT32_MAX = 3.4e38
_SIZE = re.compile(
    r"\s*([0-9]{1,19}(?:\.[0-9]{1,19})?)\s*(?:([kmgt])(ib?|b)?|b)?\s*", re.IGNORECASE
)


def wrong(name: str, expected: str, value: object) -> Error:
    # Python refuses to print an integer of thousands of digits.
    huge = isinstance(value, int) and value.bit_length() > 128
    shown = "a huge integer" if huge else " ".join(reprlib.repr(value).split())
    return Error(f"{name} must be {expected}, not {shown}")


def optional(check: Callable[[str, object], _Value], name: str, value: object) -> _Value | None:
    return None if value is None else check(name, value)


def integer(name: str, value: object) -> int:
    return _integer_within(name, value, range(-INT32_MAX - 1, INT32_MAX + 1), "a 32-bit integer")


def seed(name: str, value: object) -> int:
    return _integer_within(name, value, range(2**64), "an integer from 0 to 2**64 - 1")


def size(name: str, value: object) -> int:
    """In bytes. As elsewhere on Linux, 48G is 48GiB, and only 48GB counts in thousands."""
    expected = "a number of bytes, or a size such as 48GiB"
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        amount, prefix, ending = (part.lower() for part in match.groups(""))
        unit = (1000 if ending == "b" else 1024) ** (" kmgt".index(prefix or " "))
        if (count := int(float(amount) * unit)) < 2**63:
            return count
    if isinstance(value, float) and value.is_integer():  # Such as 48e9.
        value = int(value)
    return _integer_within(name, value, range(2**63), expected)


def number(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):  # An integer can exceed every float.
            if abs(float(value)) <= _FLOAT32_MAX:
                return float(value)
    raise wrong(name, "a finite 32-bit number", value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong(name, "True or False", value)
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        culprit = f"U+{ord(value[error.start]):04X} at character {error.start}"
        raise Error(f"{name} is not valid Unicode: it has the lone surrogate {culprit}") from None
    return value


def items(name: str, value: object, expected: str) -> list[object]:
    """The elements of a list, a tuple, an array or the like."""
    is_scalar_array = getattr(value, "ndim", None) == 0
    if (
        not isinstance(value, Iterable)
        or isinstance(value, str | bytes | bytearray | Mapping | Set)
        or is_scalar_array
    ):
        raise wrong(name, expected, value)
    return list(value)


def token_ids(name: str, value: object) -> list[int]:
    tokens = items(name, value, "a list of token ids")
    return [integer(f"each token id in {name}", token) for token in tokens]


def _integer_within(name: str, value: object, limits: range, expected: str) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) in limits:
        return int(value)
    raise wrong(name, expected, value)
