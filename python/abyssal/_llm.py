from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack

from abyssal import _arguments, _ranks
from abyssal._chat.composer import Conversation
from abyssal._chat.prompter import Prompt as PreparedPrompt
from abyssal._chat.prompter import Prompter
from abyssal._chat.tools import make_offer
from abyssal._completion import Completion
from abyssal._errors import Error
from abyssal._loading import DEMO_FOLDER, load_engine, locate_to_run, model_folder
from abyssal._options import make_options
from abyssal._reader import Reader
from abyssal._request import Sampling, make_request, set_prompt, stop_strings
from abyssal._shared_engine import SharedEngine
from abyssal._stream import Stream, run_to_end

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer]
    Prompt: TypeAlias = str | TokenIds
    Messages: TypeAlias = Sequence[Mapping[str, object]]
    Tools: TypeAlias = Sequence[Mapping[str, object]]


class LLM:
    """A loaded model. Threads may share it, and their requests then run as one batch.

    `generate`, `stream` and `chat` also take the keywords `top_k`, `top_p`, `min_p`,
    `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `seed`, `logprobs`, `logit_bias`,
    `stop`, `stop_token_ids` and `cache_salt`. A sampling argument that is absent or None takes the
    checkpoint's default, and `max_tokens=None` goes on until the model stops or the context is
    full.

    Args:
        model: A checkpoint folder, a file in one, a GGUF file, a converted folder, a hub name, or
            "demo" for the small demonstration model in this package, which is the default.
        weights: "auto" (as published), "f32", "bf16", "fp8", "q8" or "q4".
        cache: "auto", "f32", "bf16", "fp8" or "q8".
        device: "cpu", "cuda", one of several GPUs such as "cuda:1", or a PyTorch device such as
            "torch:hpu".
        threads: By default, the physical cores that this process may use.
        draft_tokens: How many tokens the model's draft layer guesses ahead, from 0 to 3, or "auto"
            for as many as prove fastest. It changes speed, and never a token.
        prefill_chunk: Prompt tokens in one step.
        max_context: Tokens of cache, which running requests share. By default the model's limit,
            or what memory allows.
        max_sequences: Requests that run at once. More wait their turn.
        prefix_cache: Reuse what earlier requests computed for the same leading tokens. That can
            change a result's rounding.
        experts: Where a GPU's routed experts are: "gpu", "cpu", or "auto" for as many layers of
            them on the GPU as fit.
        graphs: Let a GPU replay decode steps as CUDA graphs.
        ranks: "mpi" runs one model over all the processes that mpirun started, and "torch" over
            torchrun's. Only on rank 0 does this constructor return. The others work for it until
            it lets go of the model, and then raise `SystemExit`.
        expert_split: What each rank holds of the routed experts: a slice of the "width" of all, or
            some of them whole, by "expert".
        rank_timeout: The seconds for which a rank may be silent, or hold up a step.
        row_buckets: The numbers of rows to which a PyTorch device pads a step.
        page_buckets: The same for the cache pages that its decode rows read.
        warm_up: Whether it runs every such shape now. By default, unless it is a CPU or CUDA.
        yarn_beta_fast: YaRN's `beta_fast` for a GGUF file. Only a Kimi file that gives neither the
            value nor its own version needs it: 1 for K2, and 32 from K2.5 on.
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
        prefix_cache: bool = False,
        experts: str = "auto",
        graphs: bool = True,
        ranks: str | None = None,
        expert_split: str = "width",
        rank_timeout: float = _ranks.DEFAULT_TIMEOUT,
        row_buckets: Sequence[int] | None = None,
        page_buckets: Sequence[int] | None = None,
        warm_up: bool | None = None,
        yarn_beta_fast: float | None = None,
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
            prefix_cache=prefix_cache,
            experts=experts,
            graphs=graphs,
            ranks=ranks,
            expert_split=expert_split,
            rank_timeout=rank_timeout,
            row_buckets=row_buckets,
            page_buckets=page_buckets,
            warm_up=warm_up,
            yarn_beta_fast=yarn_beta_fast,
        )
        _ranks.follow_unless_first(options, lambda: locate_to_run(model, options))
        path = locate_to_run(model, options)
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
            **_switches(thinking, continue_final_message, parse_special_tokens),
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
        continue_final_message: bool = False,
        template_args: Mapping[str, object] | None = None,
        parse_special_tokens: bool = False,
    ) -> list[int]:
        """The token ids that prompt the model for a reply.

        Args:
            messages: Such as `[{"role": "user", "content": "Hello"}]`.
            tools: Functions that the model may call, in OpenAI's shape.
            thinking: Turns reasoning on or off. By default the template decides.
            continue_final_message: Leave the last message open, instead of starting a new one.
            template_args: More variables for the template.
            parse_special_tokens: Whether the text of a special token in a message becomes that
                token, as in transformers. Such text can then forge a turn.
        """
        conversation = Conversation(
            messages,
            make_offer(tools, None, parallel=True),
            template_args=template_args,
            **_switches(thinking, continue_final_message, parse_special_tokens),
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
        set_prompt(request, prompt, self._prompter)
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


def _switches(thinking: object, is_open: object, parses: object) -> dict[str, Any]:
    return {
        "thinking": _arguments.optional(_arguments.flag, "thinking", thinking),
        "continue_final_message": _arguments.flag("continue_final_message", is_open),
        "parse_special_tokens": _arguments.flag("parse_special_tokens", parses),
    }
