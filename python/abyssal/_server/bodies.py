"""Reads a request's body within its limits, and checks its fields."""

import asyncio
import codecs
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
import pydantic_core
from starlette.requests import Request

from abyssal._server import connections
from abyssal._server.errors import ApiError

MAX_BYTES = 16 << 20
MIN_BYTES_A_SECOND = 16 << 10
MAX_VALUES = 2_000_000
MAX_STRUCTURES = 500_000  # Objects, lists and strings, which take far more memory than numbers.
MAX_ITEMS = 20_000  # Messages, or parts of one.

_Item = TypeVar("_Item")
_Body = TypeVar("_Body", bound="Fields")

# Without `fail_fast`, a list of a million wrong items would give a million errors.
Items = Annotated[list[_Item], pydantic.Field(max_length=MAX_ITEMS, fail_fast=True)]
Unsupported = Mapping[str, tuple[object, ...]]
"""Fields that would change the prompt or the reply, each with the values that would not."""
EffortLevel = str | Annotated[int, pydantic.Field(ge=1, le=100)]  # The numbers are V4.1's.
TokenIds = Annotated[list[int], pydantic.Field(fail_fast=True)]


class Fields(pydantic.BaseModel):
    """No value is converted to fit, unknown fields are ignored, and null is the same as absent."""

    model_config = pydantic.ConfigDict(strict=True, hide_input_in_errors=True)
    unsupported: ClassVar[Unsupported] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise pydantic_core.PydanticCustomError("object", "Input should be a JSON object")
        present = {name: value for name, value in given.items() if value is not None}
        for name in cls.unsupported.keys() & present.keys():
            if present[name] not in cls.unsupported[name]:
                raise unsupported(name)
        return present


def unsupported(name: str, advice: str = "leave it out") -> ApiError:
    message = f"{name} is not supported: {advice}"
    return ApiError(HTTPStatus.BAD_REQUEST, message, name, "unsupported_parameter")


class Thinking(Fields):
    """The switch of Anthropic's API, which DeepSeek's also has beside OpenAI's fields."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, pydantic.Field(ge=0)] | None = None
    clear_thinking: bool = True  # GLM's.

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"


async def read(request: Request, count: Callable[[int], None]) -> bytes:
    """`count` is told of each chunk's size, and may refuse it."""
    too_large = f"the body is larger than the limit of {MAX_BYTES >> 20} MiB"
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large)
    chunks, size, due = [], 0, time.monotonic()
    try:
        async with asyncio.timeout(connections.PATIENCE_SECONDS) as deadline:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > MAX_BYTES:
                    raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large)
                count(len(chunk))
                chunks.append(chunk)
                due = min(time.monotonic(), due + len(chunk) / MIN_BYTES_A_SECOND)
                if not deadline.expired():
                    deadline.reschedule(due + connections.PATIENCE_SECONDS)
    except TimeoutError:
        raise ApiError(HTTPStatus.REQUEST_TIMEOUT, "the body came too slowly") from None
    return b"".join(chunks)


def parse(kind: type[_Body], body: bytes) -> _Body:
    _check_values(body)
    try:
        # This parser refuses nesting past 200 levels, and lone surrogates.
        given = pydantic_core.from_json(
            body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings="keys"
        )
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", "it is nested more than 200 deep")
        if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            cause = "it is UTF-16"
        raise ApiError(HTTPStatus.BAD_REQUEST, f"the body is not JSON in UTF-8: {cause}") from None
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        raise _refusal(error, given) from None


def _check_values(body: bytes) -> None:
    """Before they are parsed, which would take many times the body's size."""
    if len(body) <= MAX_STRUCTURES:
        return
    parts = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_STRUCTURES + 2)
    outside_strings = b"".join(parts[::2])
    structures = len(parts) // 2 + outside_strings.count(b"[") + outside_strings.count(b"{")
    if structures > MAX_STRUCTURES or outside_strings.count(b",") >= MAX_VALUES:
        limits = f"{MAX_VALUES} in all, and {MAX_STRUCTURES} objects, lists and strings"
        raise ApiError(
            HTTPStatus.BAD_REQUEST, f"the body has too many values: the limit is {limits}"
        )


def _refusal(error: pydantic.ValidationError, given: Any) -> ApiError:
    """Of a union's complaints, the one from furthest into the value tells what was meant."""
    complaints = [(_path(each, given), each["msg"]) for each in error.errors(include_input=False)]
    path = max((path for path, _ in complaints), key=len)
    causes = dict.fromkeys(cause for place, cause in complaints if place == path)
    field = ".".join(path) or None
    return ApiError(HTTPStatus.BAD_REQUEST, f"{field or 'the body'}: {'; or '.join(causes)}", field)


def _path(complaint: pydantic_core.ErrorDetails, value: Any) -> list[str]:
    """Where the complaint is, without the names of union members that pydantic puts between."""
    steps = []
    for step in complaint["loc"]:
        if isinstance(step, int) or (isinstance(value, dict) and value.get(step) is not None):
            value = value[step]
            steps.append(str(step)[:100])
    return [*steps, str(complaint["loc"][-1])] if complaint["type"] == "missing" else steps
