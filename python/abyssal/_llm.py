from __future__ import annotations

import contextlib
import functools
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, Unpack

from abyssal import _arguments, _core
from abyssal._completion import Completion, Stream, run_to_end
from abyssal._errors import Error
from abyssal._loading import DEMO_FOLDER, load_engine, locate_to_run, model_folder
from abyssal._options import make_options
from abyssal._request import Sampling, make_request
from abyssal._shared_engine import SharedEngine
from abyssal._text.detokenizer import Detokenizer
from abyssal._text.template import ChatTemplate, load_chat_template
from abyssal._text.tokenizer import Tokenizer, load_tokenizer, no_tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer]
    Prompt: TypeAlias = str | TokenIds
    Messages: TypeAlias = Sequence[Mapping[str, object]]


class LLM:
    """A loaded model. Threads may share it, and their requests then run as one batch.

    `generate`, `stream` and `chat` also take the keywords `top_k`, `top_p`, `min_p`,
    `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `seed`, `logprobs` and
    `stop_token_ids`. A sampling argument that is absent or None takes the checkpoint's default, and
    `max_tokens=None` goes on until the model stops or the context is full.

    Args:
        model: A checkpoint folder, a file in one, a converted folder, a hub name, or "demo" for the
            small demonstration model in this package, which is the default.
        weights: "auto" (as published), "f32", "bf16", "fp8", "q8" or "q4".
        cache: "auto", "f32", "bf16", "fp8" or "q8".
        device: "cpu".
        threads: By default, the physical cores that this process may use.
        draft_tokens: How many tokens the model's draft layer guesses ahead, from 0 to 3, or "auto"
            for as many as prove fastest. It changes speed, and never a token.
        prefill_chunk: Prompt tokens in one step.
        max_context: Tokens of cache, which running requests share. By default the model's limit,
            or what memory allows.
        max_sequences: Requests that run at once. More wait their turn.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEMO_FOLDER,
        weights: str = "auto",
        cache: str = "auto",
        device: str = "cpu",
        threads: int | None = None,
        draft_tokens: int | Literal["auto"] = "auto",
        prefill_chunk: int | None = None,
        max_context: int | None = None,
        *,
        max_sequences: int | None = None,
    ) -> None:
        options = make_options(
            weights=weights,
            cache=cache,
            device=device,
            threads=threads,
            draft_tokens=draft_tokens,
            prefill_chunk=prefill_chunk,
            max_context=max_context,
            max_sequences=max_sequences,
        )
        path = locate_to_run(model, options)
        self._folder = model_folder(path)
        self._engine = SharedEngine(load_engine(path, options))

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its completion can have together."""
        info = self._engine.info
        return min(info.max_context, info.architecture.max_positions)

    @property
    def has_tokenizer(self) -> bool:
        """Without one, prompts must be token ids and completions have no text."""
        return self._tokenizer is not None

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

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
                    self.stream(prompt, max_tokens, temperature, ignore_eos, **sampling)
                )
                for prompt in self._encode_all(prompts)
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
        request = make_request(max_tokens, temperature, ignore_eos, sampling)
        request.prompt = self._encode("the prompt", prompt)
        self._stop_at_tokenizer_eos(request)
        decode = self._tokenizer.decode if self._tokenizer else lambda _: ""
        return Stream(self._engine.submit(request), request.prompt, Detokenizer(decode))

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        temperature: float | None = None,
        ignore_eos: bool = False,
        *,
        continue_final_message: bool = False,
        template_args: Mapping[str, object] | None = None,
        **sampling: Unpack[Sampling],
    ) -> Completion:
        """The assistant's reply to `messages`, which are as for `apply_chat_template`."""
        prompt = self.apply_chat_template(
            messages, continue_final_message=continue_final_message, template_args=template_args
        )
        return self.generate([prompt], max_tokens, temperature, ignore_eos, **sampling)[0]

    def apply_chat_template(
        self,
        messages: Messages,
        *,
        continue_final_message: bool = False,
        template_args: Mapping[str, object] | None = None,
    ) -> list[int]:
        """The token ids that prompt the model for a reply.

        Args:
            messages: Such as `[{"role": "user", "content": "Hello"}]`.
            continue_final_message: Leave the last message open, instead of starting a new one.
            template_args: Variables for the template, such as `{"thinking": True}` or `tools`.
        """
        tokenizer = self._required_tokenizer()
        if self._template is None:
            raise Error(f"{self._folder} has no chat template, so it can only continue a prompt")
        is_open = _arguments.flag("continue_final_message", continue_final_message)
        prompt = self._template.render(messages, is_open, template_args)
        # The template writes any BOS itself.
        return tokenizer.encode(_arguments.text("the conversation", prompt))

    def tokenize(self, text: str) -> list[int]:
        """The token ids that `generate` makes of a prompt, with BOS if the tokenizer adds it."""
        return self._required_tokenizer().encode_prompt(_arguments.text("the text", text))

    def detokenize(self, token_ids: TokenIds) -> str:
        """The text of token ids, without special tokens."""
        tokens = _arguments.token_ids("token_ids", token_ids)
        vocab_size = self._engine.info.architecture.vocab_size
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise Error(f"token id {token} is outside the vocabulary of {vocab_size}")
        return self._required_tokenizer().decode(tokens)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self._folder)

    @functools.cached_property
    def _template(self) -> ChatTemplate | None:
        return load_chat_template(self._folder)

    def _required_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise no_tokenizer(self._folder)
        return self._tokenizer

    def _encode(self, name: str, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenize(_arguments.text(name, prompt))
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

    def _stop_at_tokenizer_eos(self, request: _core.Request) -> None:
        """Some chat models name the end of a turn only in their tokenizer's files."""
        eos = self._tokenizer.eos if self._tokenizer else None
        vocab_size = self._engine.info.architecture.vocab_size
        if eos is not None and eos < vocab_size and not request.ignore_eos:
            request.stop_token_ids = [*request.stop_token_ids, eos]
