"""Makes prompts for one model, each with what is needed to constrain and read its reply."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from abyssal import _arguments, _core
from abyssal._chat import history
from abyssal._chat.dialect import SYNTAXES, Dialect, find_dialect, tools_passage
from abyssal._chat.escaping import Escaper
from abyssal._chat.reply import ReplyFormat
from abyssal._chat.tools import Offer
from abyssal._errors import Error
from abyssal._files import Folder
from abyssal._text.template import ChatTemplate, checked_messages, load_chat_template
from abyssal._text.tokenizer import Tokenizer, load_tokenizer, no_tokenizer
from abyssal._text.v32_format import END_THINK, THINK

if TYPE_CHECKING:
    from abyssal._chat.guide import Guide, GuideCompiler

_MARKERS = {THINK, END_THINK}.union(*(syntax.markers for syntax in SYNTAXES))


class PromptTooLongError(Error):
    def __init__(self, tokens: int, limit: int, is_exact: bool = True) -> None:
        count = tokens if is_exact else f"at least {tokens}"
        super().__init__(f"prompt is too long: {count} tokens > {limit} maximum")


@dataclass(frozen=True)
class Conversation:
    messages: object
    offer: Offer = field(default_factory=lambda: Offer({}))
    json_schema: object = None
    strict_schema: bool = True
    """Refuse a schema with keywords that cannot be enforced."""
    thinking: bool | None = None
    continue_final_message: bool = False
    template_args: object = None
    parse_special_tokens: bool = False


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    format: ReplyFormat | None = None
    """None for a text that is merely continued."""
    guide: Guide | None = None


class Prompter:
    """Reads the model's text files when they are first needed. Threads may share it."""

    def __init__(self, folder: Folder, info: _core.ModelInfo) -> None:
        self._folder = folder
        self._stop_ids = info.stop_token_ids
        self.vocab_size = info.architecture.vocab_size
        self.max_context = min(info.max_context, info.architecture.max_positions)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self._folder)

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        return load_chat_template(self._folder)

    @functools.cached_property
    def eos(self) -> int | None:
        """Some chat models name the end of a turn only in their tokenizer's files."""
        eos = self.tokenizer.eos if self.tokenizer else None
        return eos if eos is not None and eos < self.vocab_size else None

    @functools.cached_property
    def special_markers(self) -> dict[int, str]:
        """The think and tool tags that are special tokens here, and that decoding so drops."""
        added = self.required_tokenizer().added.items()
        return {id_: tag.content for id_, tag in added if tag.special and tag.content in _MARKERS}

    def required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise no_tokenizer(self._folder)
        return self.tokenizer

    def decode(self, tokens: list[int]) -> str:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise Error(f"token id {token} is outside the vocabulary of {self.vocab_size}")
        return self.required_tokenizer().decode(tokens)

    def encode(self, text: str, limit: int | None = None, framed: bool = True) -> list[int]:
        """The tokens of a plain text, with BOS if it is `framed` and the tokenizer adds one."""
        tokenizer = self.required_tokenizer()
        return _within(limit, text, tokenizer.encode_prompt if framed else tokenizer.encode)

    def render(self, conversation: Conversation, limit: int | None = None) -> Prompt:
        """The prompt without its guide. One of more than `limit` tokens is refused."""
        tokenizer = self.required_tokenizer()
        try:
            text, open_tail = self._text(conversation)
        except RecursionError:
            raise Error("the conversation is nested too deeply") from None

        def encode(text: str) -> list[int]:
            # The template writes any BOS itself.
            parts = [text] if conversation.parse_special_tokens else self._escaper.split(text)
            return [token for part in parts for token in tokenizer.encode(part)]

        offer = conversation.offer
        syntax = self._dialect.syntax if offer.tools and self._dialect else None
        format = ReplyFormat(self._reasoning_after(open_tail), syntax, offer)
        return Prompt(_within(limit, _arguments.text("the conversation", text), encode), format)

    def prepare(self, conversation: Conversation, limit: int | None = None) -> Prompt:
        prompt = self.render(conversation, limit)
        offer, schema = conversation.offer, conversation.json_schema
        if schema is not None and not isinstance(schema, Mapping):
            raise _arguments.wrong("the JSON schema", "an object", schema)
        if schema is None and not offer.is_enforced:
            return prompt
        if conversation.continue_final_message and schema is not None:
            raise Error("a message that is continued cannot be held to a JSON schema")
        assert prompt.format is not None
        guide = self._compiler.compile(prompt.format, schema, conversation.strict_schema)
        return Prompt(prompt.tokens, prompt.format, guide)

    def _text(self, conversation: Conversation) -> tuple[str, str]:
        """The prompt, and the end of it that belongs to the reply."""
        messages, variables = self._template_input(conversation)
        is_open = conversation.continue_final_message
        text = self._required_template().render(messages, is_open, variables)
        if is_open:
            return text, text[-len(messages[-1]["content"]) - len(THINK + "\n") :]
        if conversation.thinking is False:
            text += self._end_of_thinking(text)
        return text, text.rstrip()[-len(END_THINK) :]

    def _template_input(
        self, conversation: Conversation
    ) -> tuple[list[history.Message], dict[str, Any]]:
        self._required_template()
        offer, arguments = conversation.offer, conversation.template_args
        if arguments is not None and not isinstance(arguments, Mapping):
            raise _arguments.wrong("template_args", "a dict", arguments)
        variables = dict(arguments or {})
        if conversation.thinking is not None:
            variables |= _switches(conversation.thinking)
        shows_tools = bool(offer.tools) and offer.max_calls != 0
        if shows_tools:
            whole = self._dialect is not None and self._dialect.needs_whole_tools
            variables["tools"] = [tool.definition(whole) for tool in offer.tools.values()]

        messages = list(
            map(history.with_reasoning_content, checked_messages(conversation.messages))
        )
        has_calls = any(message.get("tool_calls") for message in messages)
        dialect = self._dialect if shows_tools or has_calls else None
        if dialect is not None:
            messages = history.in_dialect(messages, dialect, conversation.continue_final_message)
        elif shows_tools:
            raise Error("the model's chat template has no tool calls of a known syntax")
        if not conversation.parse_special_tokens:
            joined = map(history.with_joined_parts, messages)
            messages = list(map(self._escaper.escape_message, joined))
            variables = self._escaper.escape(variables)
        if dialect is not None and shows_tools and not dialect.describes_tools:
            passage = tools_passage(dialect.syntax, variables["tools"])
            messages = history.with_system_text(messages, passage)
        return messages, variables

    def _end_of_thinking(self, text: str) -> str:
        """What skips the reasoning where the template has no switch for it, as R1's has none."""
        if text.endswith(THINK + "\n"):
            return f"\n{END_THINK}\n\n"
        if text.endswith(THINK):
            return END_THINK
        is_closed = text.rstrip().endswith(END_THINK)
        return THINK + END_THINK if not is_closed and self._always_thinks else ""

    def _reasoning_after(self, tail: str) -> Literal["open", "possible", "none"]:
        if tail.rfind(THINK) > tail.rfind(END_THINK):
            return "open"
        return "possible" if END_THINK not in tail and self._can_think else "none"

    def _required_template(self) -> ChatTemplate:
        if self.template is None:
            raise Error(f"{self._folder} has no chat template, so it can only continue a prompt")
        return self.template

    @functools.cached_property
    def _can_think(self) -> bool:
        return any(token.content == THINK for token in self.required_tokenizer().added.values())

    @functools.cached_property
    def _always_thinks(self) -> bool:
        render = functools.partial(
            self._required_template().render, [{"role": "user", "content": "Hello"}], False
        )
        return self._can_think and render(_switches(True)) == render(_switches(False))

    @functools.cached_property
    def _dialect(self) -> Dialect | None:
        return find_dialect(self._required_template())

    @functools.cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.required_tokenizer())

    @functools.cached_property
    def _compiler(self) -> GuideCompiler:
        from abyssal._chat.guide import GuideCompiler  # Slow to import.

        named = self._stop_ids if self.eos is None else [*self._stop_ids, self.eos]
        stop_ids = {token for token in named if 0 <= token < self.vocab_size}
        return GuideCompiler(
            self.required_tokenizer(), self.vocab_size, sorted(stop_ids), self.special_markers
        )


def _switches(thinking: bool) -> dict[str, bool]:
    return {"thinking": thinking, "enable_thinking": thinking}


def _within(limit: int | None, text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Encodes ever longer beginnings of a long text, so that refusing it costs little."""
    if limit is None:
        return encode(text)
    length = 4 * limit + 4096
    while 2 * length < len(text):
        # A cut can add a few tokens, but not hundreds.
        if len(encode(text[:length])) > limit + 256:
            raise PromptTooLongError(limit + 1, limit, is_exact=False)
        length *= 2
    tokens = encode(text)
    if len(tokens) > limit:
        raise PromptTooLongError(len(tokens), limit)
    return tokens
