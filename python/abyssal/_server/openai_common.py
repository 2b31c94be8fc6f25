"""What OpenAI's two completion routes share."""

import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, StringConstraints

from abyssal._errors import Error
from abyssal._server.bodies import Fields, Items
from abyssal._server.errors import ApiError
from abyssal._server.exchange import to_json
from abyssal._server.service import MAX_CHOICES, Choice, Service

MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 4_000_000  # In one reply.

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_TokenKey = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]
_Biases = Annotated[dict[_TokenKey, float], Field(max_length=20_000, fail_fast=True)]


class _StreamOptions(Fields):
    include_usage: bool = False


class SamplingBody(Fields):
    """Passed on by name to the arguments of `LLM.generate`, whose checks then apply."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool = False
    logit_bias: _Biases | None = None


class CompletionBody(SamplingBody):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False

    def sampling(self) -> dict[str, object]:
        keywords = {name: getattr(self, name) for name in SamplingBody.model_fields}
        if self.top_k == -1:  # vLLM's way to say all.
            keywords["top_k"] = 0
        if self.logit_bias is not None:
            keywords["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return keywords


class ChoicesWriter:
    """The frame around the choices, whole or streamed."""

    keep_alive = ": keep-alive\n\n"

    def __init__(
        self, service: Service, body: CompletionBody, choices: Sequence[Choice], id_prefix: str
    ) -> None:
        self._body = body
        self._choices = choices
        self._prompter = service.prompter
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": service.name,
        }

    def failure(self, error: ApiError) -> str:
        return _event(error.for_openai())

    def _chunk(self, kind: str, choice: dict[str, Any]) -> str:
        return _event(self._head | {"object": kind, "choices": [choice]})

    def _end(self, kind: str) -> str:
        usage = self._whole(kind, []) if self._body.stream_options.include_usage else None
        return (_event(usage) if usage else "") + "data: [DONE]\n\n"

    def _whole(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def _generated(self, choice: Choice) -> list[int]:
        return choice.reader.completion.token_ids

    def _usage(self) -> dict[str, Any]:
        prompts = [choice.reader.completion for choice in self._choices[:: self._body.n]]
        prompt_tokens = sum(len(each.prompt_token_ids) for each in prompts)
        completion_tokens = sum(len(self._generated(choice)) for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }

    def _token_ids(self, choice: Choice, start: int) -> dict[str, list[int]]:
        return {"token_ids": self._generated(choice)[start:]} if self._body.return_token_ids else {}

    def _bytes_of(self, token: int) -> bytes:
        tokenizer = self._prompter.tokenizer
        if tokenizer is None or token >= len(tokenizer.token_bytes):
            return b"token_id:%d" % token
        return tokenizer.token_bytes[token]


def check_logprob_count(service: Service, choices: Sequence[Choice]) -> None:
    """A reply is built in memory, and each of its log-probabilities takes some hundred bytes."""
    total = 0
    for choice in choices:
        request, prompt = choice.request, len(choice.reader.completion.prompt_token_ids)
        if request.prompt_logprobs is not None:
            total += prompt * (1 + request.prompt_logprobs)
        if request.logprobs is not None:
            room = service.prompter.max_context - prompt
            total += min(room, request.max_tokens or room) * (1 + request.logprobs)
    if total > MAX_LOGPROBS:
        raise Error(
            f"the reply could hold {total} log-probabilities, and the limit is {MAX_LOGPROBS}: "
            "ask for fewer, or set a lower max_tokens"
        )


def _event(data: object) -> str:
    return f"data: {to_json(data)}\n\n"
