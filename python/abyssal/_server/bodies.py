"""Reads a request's body within its limits, and checks its fields."""

import asyncio
import codecs
from http import HTTPStatus
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import pydantic_core
from starlette.requests import Request

from abyssal._server.errors import ApiError

MAX_BYTES = 16 << 20
MAX_PAUSE_SECONDS = 30
MAX_ITEMS = 20_000  # Messages, or parts of one.

_Item = TypeVar("_Item")
_Body = TypeVar("_Body", bound="Fields")

# Without `fail_fast`, a list of a million wrong items would give a million errors.
Items = Annotated[list[_Item], pydantic.Field(max_length=MAX_ITEMS, fail_fast=True)]
TokenIds = Annotated[list[int], pydantic.Field(fail_fast=True)]


class Fields(pydantic.BaseModel):
    """No value is converted to fit, unknown fields are ignored, and null is the same as absent."""

    model_config = pydantic.ConfigDict(strict=True, hide_input_in_errors=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise pydantic_core.PydanticCustomError("object", "Input should be a JSON object")
        return {name: value for name, value in given.items() if value is not None}


class Thinking(Fields):
    """The switch of Anthropic's API, which DeepSeek's also has beside OpenAI's fields."""

    type: Literal["enabled", "adaptive", "disabled"]

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"


async def read(request: Request) -> bytes:
    too_large = f"the body is larger than the limit of {MAX_BYTES >> 20} MiB"
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large)
    body, chunks = bytearray(), request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks, b""), MAX_PAUSE_SECONDS):
            body += chunk
            if len(body) > MAX_BYTES:
                raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large)
    except TimeoutError:
        stalled = f"no more of the body came for {MAX_PAUSE_SECONDS} seconds"
        raise ApiError(HTTPStatus.REQUEST_TIMEOUT, stalled) from None
    return bytes(body)


def parse(kind: type[_Body], body: bytes) -> _Body:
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
