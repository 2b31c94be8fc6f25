"""What OpenAI's routes share."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, StringConstraints

from abyssal._errors import Error
from abyssal._server.bodies import Fields, Items, Unsupported
from abyssal._server.encoding import COMMENT, json_pieces, to_json
from abyssal._server.errors import ApiError
from abyssal._server.service import MAX_CHOICES, Choice, Service

MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 4_000_000  # In one reply.

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_TokenKey = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]
_Biases = Annotated[dict[_TokenKey, float], Field(max_length=20_000, fail_fast=True)]
_REPETITION = AliasChoices("repetition_penalty", "repeat_penalty")
_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp's.

# Of vLLM, SGLang and llama.cpp.
_OFF_AT_0 = ["min_tokens", "mirostat", "mirostat_mode", "dynatemp_range", "dry_multiplier", "top_a"]
_OFF_AT_0 += ["xtc_probability", "n_probs", "no_repeat_ngram_size", "use_beam_search"]
_OFF_AT_0 += ["include_stop_str_in_output"]
_OFF_AT_1 = ["best_of", "typical_p", "tfs_z", "tfs", "length_penalty", "skip_special_tokens"]
_OFF_IF_EMPTY = ["grammar", "regex", "ebnf", "guided_regex", "guided_choice", "guided_grammar"]
_OFF_IF_EMPTY += ["structural_tag", "bad_words", "allowed_token_ids", "logits_processors", "lora"]


class _StreamOptions(Fields):
    include_usage: bool = False


class SamplingBody(Fields):
    """Passed on by name to the arguments of `LLM.generate`, whose checks then apply."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: Annotated[float | None, Field(validation_alias=_REPETITION)] = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool = False
    logit_bias: _Biases | None = None
    cache_salt: str | None = None
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(_OFF_AT_0, (0,)),
        **dict.fromkeys(_OFF_AT_1, (1,)),
        **dict.fromkeys(_OFF_IF_EMPTY, ("", [])),
        **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds"), ()),
        "top_n_sigma": (-1, 0),
    }

    def sampling(self) -> dict[str, object]:
        keywords = {name: getattr(self, name) for name in SamplingBody.model_fields}
        if self.top_k == -1:  # vLLM's way to say all.
            keywords["top_k"] = 0
        if self.seed is not None:
            keywords["seed"] = None if self.seed in _RANDOM_SEEDS else self.seed % 2**64
        if self.logit_bias is not None:
            keywords["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return keywords


class CompletionBody(SamplingBody):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    n_predict: int = -1  # llama.cpp's.

    @property
    def predicted_tokens(self) -> int | None:
        return self.n_predict if self.n_predict >= 0 else None


class ChoicesWriter:
    """The frame around the choices, whole or streamed."""

    def __init__(
        self, service: Service, body: CompletionBody, choices: Sequence[Choice], id_prefix: str
    ) -> None:
        # Not the body itself, which may be large.
        self._count, self._includes_usage = body.n, body.stream_options.include_usage
        self._returns_ids = body.return_token_ids
        self._choices = choices
        self._prompter = service.prompter
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": service.name,
        }

    def start(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return COMMENT

    def failure(self, error: ApiError) -> str:
        return _event(error.for_openai())

    def _chunk(self, kind: str, choice: dict[str, Any]) -> Iterator[str]:
        chunk = self._head | {"object": kind, "choices": [choice]}
        if choice["logprobs"] is None:
            return iter([_event(chunk)])
        return itertools.chain(
            ["data: "], json_pieces(chunk | {"choices": iter([choice])}), ["\n\n"]
        )

    def _end(self, kind: str) -> str:
        usage = self._whole(kind, []) if self._includes_usage else None
        return (_event(usage) if usage else "") + "data: [DONE]\n\n"

    def _whole(self, kind: str, choices: Iterable[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def _generated(self, choice: Choice) -> list[int]:
        return choice.reader.completion.token_ids

    def _usage(self) -> dict[str, Any]:
        prompts = [choice.reader.completion for choice in self._choices[:: self._count]]
        prompt_tokens = sum(len(each.prompt_token_ids) for each in prompts)
        completion_tokens = sum(len(self._generated(choice)) for choice in self._choices)
        reasoning_tokens = sum(choice.reader.reasoning_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }

    def _token_ids(self, choice: Choice, start: int) -> dict[str, list[int]]:
        return {"token_ids": self._generated(choice)[start:]} if self._returns_ids else {}

    def _bytes_of(self, token: int) -> bytes:
        tokenizer = self._prompter.tokenizer
        if tokenizer is None or token >= len(tokenizer.token_bytes):
            return b"token_id:%d" % token
        return tokenizer.token_bytes[token]


def check_logprob_count(service: Service, choices: Sequence[Choice]) -> None:
    """They stay in memory until the reply has been written."""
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
