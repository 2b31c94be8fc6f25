"""Checks a finished reply against its schemas, since a grammar can't enforce every keyword."""

import json
from collections.abc import Mapping, Sequence

from abyssal._chat.reply import Delta
from abyssal._chat.schemas import SCHEMA_FAILURE, Schema
from abyssal._errors import Error
from abyssal._sandbox.pool import Pool, SandboxError

_validators = Pool("validate.py")


class NonconformingReplyError(Error):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{SCHEMA_FAILURE}: {cause}")


class SlowCheckError(Exception):
    """The check needs more time than it was given."""


def check_reply(
    deltas: Sequence[Delta],
    is_whole: bool,
    answer: Schema | None,
    tools: Mapping[str, Schema],
    seconds: float = 0,
) -> None:
    """`tools` has the schemas that calls are held to. A reply that was cut short may lack JSON.

    Each check may take `seconds`, or with 0 as long as the sandbox allows.
    """
    calls = [delta for delta in deltas if delta.kind == "call"]
    for call in calls:
        if call.name in tools:
            _check(f"the call of {call.name}", tools[call.name], call.text, seconds)
    if answer is not None and is_whole and not calls:
        content = "".join(delta.text for delta in deltas if delta.kind == "content")
        _check("the answer", answer, content, seconds)


def _check(name: str, schema: Schema, text: str, seconds: float) -> None:
    try:
        verdict = _validators.ask(json.dumps([schema, text, seconds], default=dict))
    except SandboxError as error:
        raise NonconformingReplyError(f"the check of {name} failed: {error}") from None
    if not verdict:
        raise SlowCheckError
    if (fault := verdict["fault"]) is not None:
        raise NonconformingReplyError(f"in {name}, {fault}")
