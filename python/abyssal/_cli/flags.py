"""The arguments that several commands share."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from abyssal import _arguments, _core
from abyssal._chat.composer import Conversation
from abyssal._chat.prompter import Prompt
from abyssal._llm import LLM, prompter_of
from abyssal._options import make_options
from abyssal._request import make_request, stop_strings
from abyssal._stream import Stream

_MODEL = Argument(
    metavar="MODEL", help="A folder, a file in one, a GGUF file, a hub name, or demo."
)
Model = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
Weights = Annotated[str, Option(help="auto (as published), f32, bf16, fp8, q8 or q4.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, or such as torch:hpu.")]
Threads = Annotated[int | None, Option("--threads", "-t", help="By default, the physical cores.")]
YarnBetaFast = Annotated[
    float | None, Option(help="For a Kimi GGUF file that asks for it: 1 for K2, 32 from K2.5 on.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


class UsageError(typer.TyperException):
    exit_code = 2


@dataclass(frozen=True)
class EngineFlags:
    """The arguments of `LLM`."""

    weights: Weights = "auto"
    cache: Annotated[str, Option(help="auto, f32, bf16, fp8 or q8.")] = "auto"
    device: Device = "cpu"
    threads: Threads = None
    draft_tokens: Annotated[str, Option(help="auto, or 0 to 3 tokens to guess ahead.")] = "auto"
    prefill_chunk: Annotated[int | None, Option(help="Prompt tokens in one step.")] = None
    max_context: Annotated[int | None, Option(help="Tokens of cache.")] = None
    max_sequences: Annotated[int | None, Option(help="Requests that run at once.")] = None
    prefix_cache: Annotated[
        bool | None, Option(help="Reuse what earlier prompts computed. On in chat and serve.")
    ] = None
    experts: Annotated[str, Option(help="With a GPU, where they are: auto, cpu or gpu.")] = "auto"
    graphs: Annotated[bool, Option(help="Let a GPU replay decode steps.")] = True
    row_buckets: Annotated[
        str | None,
        Option(metavar="SIZES", help="A PyTorch device's padded steps, such as 1,8,512."),
    ] = None
    page_buckets: Annotated[
        str | None, Option(metavar="SIZES", help="The same for pages of cache.")
    ] = None
    warm_up: Annotated[bool | None, Option(help="Run all those shapes at the start.")] = None
    yarn_beta_fast: YarnBetaFast = None

    def reusing_prefixes(self) -> "EngineFlags":
        """With the prefix cache on, unless it was turned off."""
        return dataclasses.replace(self, prefix_cache=self.prefix_cache is not False)

    def options(self, **about_ranks: Any) -> _core.Options:
        return make_options(**self._keywords(), **about_ranks)

    def load(self, model: str, **about_ranks: Any) -> LLM:
        return LLM(model, **self._keywords(), **about_ranks)

    def _keywords(self) -> dict[str, Any]:
        draft_tokens: int | Literal["auto"] = "auto"
        if self.draft_tokens != "auto":
            try:
                draft_tokens = int(self.draft_tokens)
            except ValueError:
                raise UsageError("--draft-tokens takes auto or a count") from None
        parsed: dict[str, Any] = {
            "draft_tokens": draft_tokens,
            "prefix_cache": bool(self.prefix_cache),
        }
        for name in ("row_buckets", "page_buckets"):
            if (listed := getattr(self, name)) is not None:
                parsed[name] = parse_integers(f"--{name.replace('_', '-')}", listed)
        return dataclasses.asdict(self) | parsed


@dataclass(frozen=True)
class SamplingFlags:
    """The arguments of `LLM.generate`."""

    max_tokens: Annotated[
        int | None, Option("--max-tokens", "-n", help="By default, until the model stops.")
    ] = None
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None
    top_k: Annotated[int | None, Option(help="Keep this many tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, Option(help="Keep this much of the probability.")] = None
    min_p: Annotated[float | None, Option(help="Keep tokens this likely, next to the best.")] = None
    repetition_penalty: Annotated[float | None, Option(help="1 is no penalty.")] = None
    presence_penalty: Annotated[float | None, Option(help="Once for a token already used.")] = None
    frequency_penalty: Annotated[float | None, Option(help="For each use of a token.")] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end.")] = False
    stop_token_ids: Annotated[str | None, Option(metavar="IDS", help="Such as 5,6,7.")] = None
    stop: Annotated[list[str] | None, Option(help="A text to stop at. May be repeated.")] = None
    logit_bias: Annotated[str | None, Option(metavar="BIASES", help="Such as 5=-100,6=2.")] = None
    cache_salt: Annotated[str | None, Option(help="Share cached prefixes only with this.")] = None

    def __post_init__(self) -> None:
        # A mistake should not wait for the model to load.
        make_request(self.max_tokens, self.temperature, self.ignore_eos, self._keywords())
        stop_strings(self.stop)

    def stream(self, llm: LLM, prompt: str | list[int], logprobs: int | None = None) -> Stream:
        keywords = self._keywords()
        keywords["logprobs"] = logprobs
        return llm.stream(prompt, self.max_tokens, self.temperature, self.ignore_eos, **keywords)

    def _keywords(self) -> dict[str, Any]:
        keywords = dataclasses.asdict(self)
        del keywords["max_tokens"], keywords["temperature"], keywords["ignore_eos"]
        if self.stop_token_ids is not None:
            keywords["stop_token_ids"] = parse_integers("--stop-token-ids", self.stop_token_ids)
        if self.logit_bias is not None:
            keywords["logit_bias"] = _parse_biases(self.logit_bias)
        return keywords


@dataclass(frozen=True)
class TemplateFlags:
    system: Annotated[str | None, Option(help="A system message.")] = None
    template_args: Annotated[
        str | None, Option(metavar="JSON", help='For the chat template: {"thinking": true}.')
    ] = None

    def __post_init__(self) -> None:
        self._arguments()

    def prompt(self, llm: LLM, turns: list[dict[str, Any]]) -> Prompt:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        conversation = Conversation(system + turns, template_args=self._arguments())
        return prompter_of(llm).render(conversation, prompter_of(llm).longest_prompt)

    def _arguments(self) -> dict[str, object]:
        try:
            arguments = json.loads(self.template_args or "{}")
        except (ValueError, RecursionError) as error:
            raise UsageError(f"--template-args is not valid JSON: {error}") from None
        if not isinstance(arguments, dict):
            raise UsageError("--template-args must be a JSON object")
        return arguments


@dataclass(frozen=True)
class ShapeFlags:
    shape: Annotated[
        str | None,
        Option(help=f"Random weights in place of MODEL: {', '.join(_core.shape_names())}."),
    ] = None
    layers: Annotated[int | None, Option(help="Cut the shape to this many layers.")] = None

    def source(self, model: str | None, locate: Callable[[str], Path]) -> Path | _core.Shape:
        if self.shape is None and model is not None:
            if self.layers is not None:
                raise UsageError("--layers goes with --shape")
            return locate(model)
        if self.shape is None or model is not None:
            raise UsageError("give either MODEL or --shape")
        layers = _arguments.optional(_arguments.integer, "--layers", self.layers)
        return _core.Shape(_arguments.text("--shape", self.shape), layers)


def parse_integers(flag: str, listed: str) -> list[int]:
    try:
        values = [int(item) for item in listed.split(",")]
    except ValueError:
        raise UsageError(f"{flag} takes integers with commas between, not {listed!r}") from None
    return [_arguments.integer(f"each of {flag}", value) for value in values]


def _parse_biases(listed: str) -> dict[int, float]:
    try:
        pairs = (item.split("=") for item in listed.split(","))
        return {int(token): float(bias) for token, bias in pairs}
    except ValueError:
        raise UsageError(
            f"--logit-bias takes ID=BIAS with commas between, not {listed!r}"
        ) from None


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each dataclass parameter of `command` as that class's fields."""
    groups: dict[str, type] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation  # type: ignore[assignment]
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def run(**values: object) -> None:
        for name, group in groups.items():
            fields = {field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            values[name] = group(**fields)
        command(**values)

    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
