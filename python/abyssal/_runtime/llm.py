from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias, Unpack, get_type_hints

from abyssal import _arguments, _core
from abyssal._chat.composer import Conversation
from abyssal._chat.prompter import Prompt as PreparedPrompt
from abyssal._chat.prompter import Prompter
from abyssal._chat.tools import make_offer
from abyssal._errors import Error
from abyssal._models.loading import load_engine, locate_to_run, model_folder
from abyssal._runtime import process_group
from abyssal._runtime.completion import Completion
from abyssal._runtime.options import ABOUT, Arguments
from abyssal._runtime.reader import Reader
from abyssal._runtime.request import Sampling, make_request, set_prompt, stop_strings
from abyssal._runtime.shared_engine import SharedEngine
from abyssal._runtime.stream import Stream, run_to_end

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer]
    Prompt: TypeAlias = str | TokenIds
    Messages: TypeAlias = Sequence[Mapping[str, object]]
    Tools: TypeAlias = Sequence[Mapping[str, object]]


_Parameters = ParamSpec("_Parameters")


def _with_parameters_of(
    table: Callable[_Parameters, Arguments],
) -> Callable[[Callable[[LLM, Arguments], None]], Callable[Concatenate[LLM, _Parameters], None]]:
    """Gives the constructor the table's signature and help, for people and for type checkers."""

    def decorate(
        load: Callable[[LLM, Arguments], None],
    ) -> Callable[Concatenate[LLM, _Parameters], None]:
        Arguments.__init__.__qualname__ = load.__qualname__  # For a TypeError's message.

        @functools.wraps(Arguments.__init__, assigned=("__name__", "__qualname__"))
        def construct(self: LLM, /, *given: _Parameters.args, **named: _Parameters.kwargs) -> None:
            load(self, table(*given, **named))

        signature, types = inspect.signature(construct), get_type_hints(Arguments)
        construct.__signature__ = signature.replace(  # type: ignore[attr-defined]
            parameters=[
                each.replace(annotation=types.get(name, each.empty))
                for name, each in signature.parameters.items()
            ]
        )
        lines = (f"    {name}: {about.help}" for name, about in ABOUT.items())
        construct.__doc__ = "\n".join(("Args:", *lines))
        return construct

    return decorate


class LLM:
    """A loaded model. Threads may share it, and their requests then run as one batch.

    `generate`, `stream` and `chat` also take the keywords `top_k`, `top_p`, `min_p`,
    `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `seed`, `logprobs`, `logit_bias`,
    `stop`, `stop_token_ids` and `cache_salt`. A sampling argument that is absent or None takes the
    checkpoint's default, and `max_tokens=None` goes on until the model stops or the context is
    full.
    """

    @_with_parameters_of(Arguments)
    def __init__(self, arguments: Arguments) -> None:
        options = arguments.options()
        process_group.follow_unless_first(options, lambda: locate_to_run(arguments.model, options))
        path = locate_to_run(arguments.model, options)
        self._engine = SharedEngine(load_engine(path, options))
        self._prompter = Prompter(model_folder(path), self._engine.info)

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its completion can have together."""
        return self._prompter.max_context

    @property
    def has_tokenizer(self) -> bool:
        """Without one, prompts must be token ids and completions have no text."""
        return self._prompter.tokenizer is not None

    @property
    def has_chat_template(self) -> bool:
        return self._prompter.template is not None

    def logits(self, token_ids: TokenIds) -> NDArray[np.float32]:
        """An array of shape [tokens, vocabulary], whose row i predicts token i + 1."""
        return self._engine.logits(_arguments.token_ids("token_ids", token_ids))

    def draft_logits(self, token_ids: TokenIds) -> NDArray[np.float32]:
        """The draft layer's logits for the tokens after these, of shape [drafts, vocabulary].

        Each row takes the likeliest token of the one before as given.
        """
        return self._engine.draft_logits(_arguments.token_ids("token_ids", token_ids))

    def generate(
        self,
        prompts: str | Sequence[Prompt] | NDArray[np.integer],
        max_tokens: int | None = 64,
        temperature: float | None = 0.0,
        ignore_eos: bool = False,
        **sampling: Unpack[Sampling],
    ) -> list[Completion]:
        """Continues each prompt as it stands, with no chat template. A string is one prompt."""
        with contextlib.ExitStack() as running:
            streams = [
                running.enter_context(
                    self._start(
                        PreparedPrompt(tokens), max_tokens, temperature, ignore_eos, sampling
                    )
                )
                for tokens in self._encode_all(prompts)
            ]
            return [run_to_end(stream) for stream in streams]

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = 64,
        temperature: float | None = 0.0,
        ignore_eos: bool = False,
        **sampling: Unpack[Sampling],
    ) -> Stream:
        """As `generate` for one prompt, but gives the text as it comes."""
        prepared = PreparedPrompt(self._encode("the prompt", prompt))
        return self._start(prepared, max_tokens, temperature, ignore_eos, sampling, may_pause=True)

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        temperature: float | None = None,
        ignore_eos: bool = False,
        *,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, object] | None = None,
        json_schema: Mapping[str, object] | None = None,
        thinking: bool | None = None,
        reasoning_effort: str | int | None = None,
        continue_final_message: bool = False,
        template_args: Mapping[str, object] | None = None,
        parse_special_tokens: bool = False,
        **sampling: Unpack[Sampling],
    ) -> Completion:
        """The assistant's reply: whole in `text`, and taken apart in `message`.

        Args:
            tool_choice: "auto", "none", "required", or {"function": {"name": ...}} to force one.
            json_schema: A schema that the answer, after any reasoning, is held to.

        The other arguments are as for `apply_chat_template`.
        """
        conversation = Conversation(
            messages,
            make_offer(tools, tool_choice, parallel=True),
            json_schema,
            template_args=template_args,
            **_switches(thinking, reasoning_effort, continue_final_message, parse_special_tokens),
        )
        prompt = self._prompter.prepare(conversation, self._prompter.longest_prompt)
        if prompt.guide is not None:
            prompt.guide.compile()
        with self._start(prompt, max_tokens, temperature, ignore_eos, sampling) as stream:
            return run_to_end(stream)

    def apply_chat_template(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        thinking: bool | None = None,
        reasoning_effort: str | int | None = None,
        continue_final_message: bool = False,
        template_args: Mapping[str, object] | None = None,
        parse_special_tokens: bool = False,
    ) -> list[int]:
        """The token ids that prompt the model for a reply.

        Args:
            messages: Such as `[{"role": "user", "content": "Hello"}]`.
            tools: Functions that the model may call, in OpenAI's shape.
            thinking: Turns reasoning on or off. By default the template decides.
            reasoning_effort: Such as "low", "high" or "max", for the models that have levels.
                DeepSeek V4.1 also takes a number from 1 to 100.
                Without `thinking`, it turns reasoning on, and "none" turns it off.
            continue_final_message: Leave the last message open, instead of starting a new one.
            template_args: More variables for the template.
            parse_special_tokens: Whether the text of a special token in a message becomes that
                token, as in transformers. Such text can then forge a turn.
        """
        conversation = Conversation(
            messages,
            make_offer(tools, None, parallel=True),
            template_args=template_args,
            **_switches(thinking, reasoning_effort, continue_final_message, parse_special_tokens),
        )
        return self._prompter.render(conversation).tokens

    def tokenize(self, text: str) -> list[int]:
        """The token ids that `generate` makes of a prompt, with BOS if the model takes one."""
        return self._prompter.encode(_arguments.text("the text", text))

    def detokenize(self, token_ids: TokenIds) -> str:
        """The text of token ids, without special tokens."""
        return self._prompter.decode(_arguments.token_ids("token_ids", token_ids))

    def _start(
        self,
        prompt: PreparedPrompt,
        max_tokens: int | None,
        temperature: float | None,
        ignore_eos: bool,
        sampling: Sampling,
        may_pause: bool = False,
    ) -> Stream:
        request = make_request(max_tokens, temperature, ignore_eos, sampling)
        set_prompt(request, prompt)
        if constraint := self._prompter.constraint(prompt):
            request.constrain(constraint)
        stops = stop_strings(sampling.get("stop"))
        reader = Reader(self._prompter, prompt, stops, self._prompter.markers(stops))
        return Stream(self._engine.submit(request, may_pause, constraint is not None), reader)

    def _encode(self, name: str, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            text = _arguments.text(name, prompt)
            return self._prompter.encode(text, self._prompter.longest_prompt)
        tokens = _arguments.items(name, prompt, "a string or a list of token ids")
        return _arguments.token_ids(name, tokens)

    def _encode_all(self, prompts: object) -> list[list[int]]:
        expected = "a list of strings or of token-id lists"
        if isinstance(prompts, str):
            prompts = [prompts]
        listed = _arguments.items("prompts", prompts, expected)
        if listed and isinstance(listed[0], numbers.Integral):
            raise Error(f"prompts must be {expected}: for one list of ids, write [ids]")
        return [self._encode(f"prompts[{index}]", prompt) for index, prompt in enumerate(listed)]


def prompter_of(llm: LLM) -> Prompter:
    """For the commands, which need a reply's format as well as its prompt."""
    return llm._prompter


def info_of(llm: LLM) -> _core.ModelInfo:
    return llm._engine.info


def _switches(thinking: object, effort: object, is_open: object, parses: object) -> dict[str, Any]:
    if effort is not None:
        check = _arguments.integer if isinstance(effort, numbers.Real) else _arguments.text
        effort = check("reasoning_effort", effort)
    return {
        "thinking": _arguments.optional(_arguments.flag, "thinking", thinking),
        "reasoning_effort": effort,
        "continue_final_message": _arguments.flag("continue_final_message", is_open),
        "parse_special_tokens": _arguments.flag("parse_special_tokens", parses),
    }
