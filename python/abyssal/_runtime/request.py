"""A request for the engine, from a caller's arguments."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from abyssal import _core
from abyssal._arguments import flag, integer, items, number, optional, seed, text, token_ids, wrong
from abyssal._chat.prompter import Prompt
from abyssal._errors import Error

MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_SALT_LENGTH = 1024


class Sampling(TypedDict, total=False):
    """The keywords that `generate`, `stream` and `chat` share. None is the same as absent."""

    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logprobs: int | None
    stop_token_ids: Sequence[int] | None
    stop: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | None
    cache_salt: str | None


def make_request(
    max_tokens: object, temperature: object, ignore_eos: object, keywords: Mapping[str, object]
) -> _core.Request:
    """A request that lacks only its prompt."""
    for name in keywords:
        if name not in Sampling.__optional_keys__:
            known = ", ".join(Sampling.__annotations__)
            raise Error(f"unknown argument {name!r}: the sampling arguments are {known}")

    def real(name: str) -> float | None:
        return optional(number, name, keywords.get(name))

    request = _core.Request()
    request.max_tokens = optional(integer, "max_tokens", max_tokens)
    request.ignore_eos = flag("ignore_eos", ignore_eos)
    request.logprobs = optional(integer, "logprobs", keywords.get("logprobs"))
    stop_ids = optional(token_ids, "stop_token_ids", keywords.get("stop_token_ids"))
    request.stop_token_ids = stop_ids or []
    request.cache_salt = salt = optional(text, "cache_salt", keywords.get("cache_salt")) or ""
    if len(salt) > MAX_SALT_LENGTH:
        raise Error(f"cache_salt takes at most {MAX_SALT_LENGTH} characters")

    sampling = request.sampling
    sampling.temperature = optional(number, "temperature", temperature)
    sampling.top_k = optional(integer, "top_k", keywords.get("top_k"))
    sampling.top_p = real("top_p")
    sampling.min_p = real("min_p")
    sampling.repetition_penalty = real("repetition_penalty")
    sampling.presence_penalty = real("presence_penalty") or 0.0
    sampling.frequency_penalty = real("frequency_penalty") or 0.0
    sampling.seed = optional(seed, "seed", keywords.get("seed"))
    sampling.logit_bias = optional(_biases, "logit_bias", keywords.get("logit_bias")) or []
    return request


def set_prompt(request: _core.Request, prompt: Prompt) -> None:
    """The request still lacks the prompt's constraint, of which each sequence needs its own."""
    request.prompt = prompt.tokens
    if prompt.guide is not None:
        request.ignore_eos = False  # A grammar has nothing to allow after its end.


def stop_strings(value: object) -> list[str]:
    """Without empty ones, which some clients send to mean none."""
    if value is None:
        return []
    listed = [value] if isinstance(value, str) else items("stop", value, "a list of strings")
    stops = list(filter(None, (text("each stop string", stop) for stop in listed)))
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise Error(f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters each")
    return stops


def _biases(name: str, value: object) -> list[tuple[int, float]]:
    if not isinstance(value, Mapping):
        raise wrong(name, "a dict from token ids to numbers", value)
    return [
        (integer(f"each token id in {name}", token), number(f"each value of {name}", bias))
        for token, bias in value.items()
    ]
