"""Makes prompts for one model, each with what is needed to constrain and read its reply."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from abyssal import _arguments, _core
from abyssal._chat.composer import Composer, Conversation
from abyssal._chat.constraint import Constraint, ReasoningBudget
from abyssal._chat.dialect import SYNTAXES
from abyssal._chat.length import check_length, refuse_early
from abyssal._chat.reply import ReplyFormat
from abyssal._errors import Error
from abyssal._models.files import Folder
from abyssal._text.tags import END_THINK, THINK
from abyssal._text.template import ChatTemplate, checked_messages, load_chat_template
from abyssal._text.tokenizer import Tokenizer, load_tokenizer, no_tokenizer

if TYPE_CHECKING:
    from abyssal._chat.guide import Guide, GuideCompiler

_MARKERS = {THINK, END_THINK}.union(*(syntax.markers for syntax in SYNTAXES))


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    format: ReplyFormat | None = None
    """None for a text that is merely continued."""
    guide: Guide | None = None
    """It must be compiled before a request runs."""
    budget: ReasoningBudget | None = None


class Prompter:
    """Reads the model's text files when they are first needed. Threads may share it."""

    def __init__(self, folder: Folder, info: _core.ModelInfo) -> None:
        self._folder = folder
        self.vocab_size = info.architecture.vocab_size
        self.stop_ids = frozenset(id_ for id_ in info.stop_token_ids if id_ < self.vocab_size)
        """Those with which the model itself ends a reply."""
        self.max_context = min(info.max_context, info.architecture.max_positions)
        self.longest_prompt = self.max_context - 1

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self._folder)

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        return load_chat_template(self._folder)

    def markers(self, stops: Sequence[str] = ()) -> Mapping[int, str]:
        """The special tokens that decoding would drop, but that are tags or in a stop string."""
        if not stops:
            return self._tags
        joined = "\0".join(stops)
        return self._tags | {id_: text for id_, text in self._specials.items() if text in joined}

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
        """The tokens of a plain text, with BOS if it is `framed` and the model takes one."""
        tokenizer = self.required_tokenizer()
        refuse_early(tokenizer, [text], limit)
        tokens = tokenizer.encode_prompt(text) if framed else tokenizer.encode(text)
        check_length(tokens, limit)
        return tokens

    def render(self, conversation: Conversation, limit: int | None = None) -> Prompt:
        """The prompt without what constrains it. One of more than `limit` tokens is refused."""
        tokenizer, composer = self.required_tokenizer(), self._composer
        messages = checked_messages(conversation.messages)
        # A template may shorten only what an assistant said.
        contents = (each.get("content") for each in messages if each["role"] != "assistant")
        texts = [content for content in contents if isinstance(content, str)]
        refuse_early(tokenizer, texts, limit)
        try:
            parts, format = composer.compose(messages, conversation)
        except RecursionError:
            raise Error("the conversation is nested too deeply") from None
        refuse_early(tokenizer, parts, limit)
        # The template writes any BOS itself.
        tokens = [token for part in parts for token in tokenizer.encode(part)]
        check_length(tokens, limit)
        return Prompt(tokens, format)

    def prepare(self, conversation: Conversation, limit: int | None = None) -> Prompt:
        prompt = self.render(conversation, limit)
        format, schema = prompt.format, conversation.json_schema
        assert format is not None
        if conversation.reasoning_budget is not None and format.reasoning != "none":
            is_open, tokenizer = format.reasoning == "open", self.required_tokenizer()
            budget = ReasoningBudget(conversation.reasoning_budget, is_open, tokenizer)
            prompt = dataclasses.replace(prompt, budget=budget)
        if schema is not None and not isinstance(schema, Mapping):
            raise _arguments.wrong("the JSON schema", "an object", schema)
        if schema is None and not conversation.offer.is_enforced:
            return prompt
        if conversation.continue_final_message and schema is not None:
            raise Error("a message that is continued cannot be held to a JSON schema")
        from abyssal._chat.guide import Guide  # Slow to import.

        guide = Guide(self._compiler, format, schema, conversation.strict_schema)
        return dataclasses.replace(prompt, guide=guide)

    def constraint(self, prompt: Prompt) -> Constraint | None:
        """A new one, for one sequence."""
        if prompt.guide is None and prompt.budget is None:
            return None
        return Constraint(self.vocab_size, prompt.guide, prompt.budget)

    @functools.cached_property
    def _specials(self) -> dict[int, str]:
        added = self.tokenizer.added if self.tokenizer else {}
        return {id_: token.content for id_, token in added.items() if token.special}

    @functools.cached_property
    def _tags(self) -> dict[int, str]:
        return {id_: text for id_, text in self._specials.items() if text in _MARKERS}

    @functools.cached_property
    def _composer(self) -> Composer:
        if self.template is None:
            raise Error(f"{self._folder} has no chat template, so it can only continue a prompt")
        return Composer(self.template, self.required_tokenizer())

    @functools.cached_property
    def _compiler(self) -> GuideCompiler:
        from abyssal._chat.guide import GuideCompiler

        tokenizer = self.required_tokenizer()
        return GuideCompiler(tokenizer, self.vocab_size, sorted(self.stop_ids), self._tags)
