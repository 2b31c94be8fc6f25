"""The arguments that several commands share."""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer import Argument, Option

from abyssal import _arguments, _core
from abyssal._chat.composer import Conversation
from abyssal._chat.prompter import Prompt
from abyssal._cli.output import print_warning
from abyssal._runtime.llm import LLM, prompter_of
from abyssal._runtime.options import ABOUT, Arguments
from abyssal._runtime.request import make_request, stop_strings
from abyssal._runtime.stream import Stream

_MODEL = Argument(
    metavar="MODEL", help="A folder, a file in one, a GGUF file, a hub name, or demo."
)
Model = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]


def _token_count(typed: str) -> int:
    """Contexts come in powers of two, so 32k is 32768."""
    if not (parts := re.fullmatch(r"([+-]?[0-9]{1,30})([km]?)", typed.strip().lower())):
        raise typer.BadParameter(f"{typed!r} is not a count, such as 4096 or 32k")
    return int(parts[1]) * {"": 1, "k": 1 << 10, "m": 1 << 20}[parts[2]]


_SIZES = ("memory", "hot_experts", "disk_cache_size")


def _option(name: str) -> Any:
    """The flag for an argument of `LLM`."""
    if name == "max_context":
        return Option(help=ABOUT[name].help, metavar="COUNT", parser=_token_count)
    names = {"threads": ("--threads", "-t")}.get(name, ())
    metavars = dict.fromkeys(_SIZES, "SIZE") | {"disk_cache": "DIR"}
    metavar = "SIZES" if "buckets" in name else metavars.get(name)
    return Option(*names, help=ABOUT[name].help, metavar=metavar)


Weights = Annotated[str, _option("weights")]
Device = Annotated[str, _option("device")]
Threads = Annotated[int | None, _option("threads")]
YarnBetaFast = Annotated[float | None, _option("yarn_beta_fast")]
ExpertSplit = Annotated[str, _option("expert_split")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


class UsageError(typer.TyperException):
    exit_code = 2


REUSING_PREFIXES = Arguments(prefix_cache=True)


def load(model: str, engine: Arguments) -> LLM:
    return LLM(**vars(dataclasses.replace(engine, model=model)))


@dataclass(frozen=True)
class SamplingFlags:
    """The arguments of `LLM.generate`."""

    max_tokens: Annotated[
        int | None,
        Option(
            "--max-tokens",
            "-n",
            metavar="COUNT",
            parser=_token_count,
            help="By default, until the model stops.",
        ),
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


def user_message(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


@dataclass(frozen=True)
class TemplateFlags:
    system: Annotated[str | None, Option(help="A system message.")] = None
    think: Annotated[
        bool | None,
        Option(
            "--think/--no-think", help="Reason before answering. By default, as the model does."
        ),
    ] = None
    reasoning_effort: Annotated[
        str | None, Option(metavar="LEVEL", help="Such as low, high or max. none is no reasoning.")
    ] = None
    template_args: Annotated[
        str | None, Option(metavar="JSON", help="More variables for the chat template.")
    ] = None

    def __post_init__(self) -> None:
        self._arguments()

    def prompt(self, llm: LLM, turns: list[dict[str, Any]]) -> Prompt:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        conversation = Conversation(
            system + turns,
            thinking=self.think,
            reasoning_effort=self.reasoning_effort,
            template_args=self._arguments(),
        )
        return prompter_of(llm).render(conversation, prompter_of(llm).longest_prompt)

    def reasons(self, llm: LLM) -> bool:
        format = dataclasses.replace(self, system=None).prompt(llm, [user_message("?")]).format
        return format is not None and format.reasoning != "none"

    def warn_if_unheeded(self, llm: LLM) -> None:
        if self.think is not None and self.reasons(llm) != self.think:
            print_warning(
                f"This model's reasoning can't be turned {'on' if self.think else 'off'}."
            )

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


def _parse_draft_tokens(flag: str, typed: str) -> int | str:
    try:
        return typed if typed == "auto" else int(typed)
    except ValueError:
        raise UsageError(f"{flag} takes auto or a count") from None


# The arguments of `LLM` that typer can't parse, and those that `RankFlags` or MODEL give instead.
_TYPED_AS_TEXT: dict[str, Callable[[str, str], object]] = {
    "draft_tokens": _parse_draft_tokens,
    **dict.fromkeys((*_SIZES, "disk_cache"), lambda _, typed: typed),
    "row_buckets": parse_integers,
    "page_buckets": parse_integers,
}
_GIVEN_OTHERWISE = ("model", "ranks", "expert_split", "rank_timeout")


def _flags_of(group: inspect.Parameter) -> list[inspect.Parameter]:
    fields = list(inspect.signature(group.annotation).parameters.values())
    if group.annotation is not Arguments:
        return fields
    defaults = Arguments() if group.default is group.empty else group.default
    flags = []
    for field in fields:
        if (name := field.name) not in _GIVEN_OTHERWISE:
            kind = str | None if name in _TYPED_AS_TEXT else get_args(field.annotation)[0]
            annotation = Annotated[kind, _option(name)]  # type: ignore[valid-type]
            flags.append(field.replace(annotation=annotation, default=getattr(defaults, name)))
    return flags


def _parsed(name: str, value: Any) -> object:
    parse = _TYPED_AS_TEXT.get(name)
    return parse(f"--{name.replace('_', '-')}", value) if parse and value is not None else value


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each dataclass parameter of `command` as that class's fields."""
    groups: dict[inspect.Parameter, list[inspect.Parameter]] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter] = _flags_of(parameter)
            parameters += groups[parameter]
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def run(**values: object) -> None:
        for group, flags in groups.items():
            fields = {flag.name: _parsed(flag.name, values.pop(flag.name)) for flag in flags}
            values[group.name] = group.annotation(**fields)
        command(**values)

    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
