"""The body of Anthropic's /v1/messages, and the conversation that it holds."""

from http import HTTPStatus
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field

from abyssal._chat.composer import Conversation
from abyssal._chat.habits import THINKING_SWITCHES
from abyssal._errors import Error
from abyssal._server.apis.anthropic_blocks import Block, Message, TurnConfig, text_of, to_turns
from abyssal._server.apis.anthropic_tools import ToolChoice, ToolField, toolbox_of
from abyssal._server.apis.system_text import without_billing_line
from abyssal._server.bodies import Fields, Items, Thinking, Unsupported, unsupported
from abyssal._server.errors import NO_THREADS, ApiError
from abyssal._server.service import MAX_COUNTED_TOKENS

# By the type of an edit that isn't made: the prompt tokens from which it would be.
_DEFAULT_TRIGGERS = {"clear_tool_uses_20250919": 100_000, "compact_20260112": 150_000}
_CLEAR_THINKING = "clear_thinking_20251015"


class _Format(Fields):
    type: Literal["json_schema"]
    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class _OutputConfig(TurnConfig):
    format: _Format | None = None
    unsupported: ClassVar[Unsupported] = {"task_budget": ()}


class _Amount(Fields):
    type: str
    value: Annotated[int, Field(ge=0)] = 0


class _Edit(Fields):
    type: str
    keep: Literal["all"] | _Amount = _Amount(type="thinking_turns", value=1)
    trigger: _Amount | None = None


class _ContextManagement(Fields):
    edits: Items[_Edit] = []  # noqa: RUF012

    def kept_turns(self) -> int | None:
        keep = next((edit.keep for edit in self.edits if edit.type == _CLEAR_THINKING), None)
        if keep is None:
            return 1
        return None if keep == "all" or keep.type == "all" else max(1, keep.value)

    def longest_prompt(self) -> int:
        """Where an edit would shorten it, the prompt is too long, and the client shortens it."""
        limits = [MAX_COUNTED_TOKENS]
        for edit in (edit for edit in self.edits if edit.type != _CLEAR_THINKING):
            trigger = edit.trigger
            if edit.type not in _DEFAULT_TRIGGERS or (trigger and trigger.type != "input_tokens"):
                raise unsupported("context_management", f"leave out {edit.type[:64]}")
            limits.append(trigger.value if trigger else _DEFAULT_TRIGGERS[edit.type])
        return min(limits)


class ConversationBody(Fields):
    model: str | None = None
    messages: Items[Message]
    system: str | Items[Block] = ""
    tools: Items[ToolField] = []  # noqa: RUF012
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    context_management: _ContextManagement = _ContextManagement()
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    thread: object = None
    unsupported: ClassVar[Unsupported] = {"container": (), "compaction": (), "mcp_servers": ([],)}

    @pydantic.field_validator("thread")
    @classmethod
    def _refuse_threads(cls, _: object) -> None:
        message = "this server keeps no threads: send the whole conversation"
        raise ApiError(HTTPStatus.BAD_REQUEST, message, "thread", NO_THREADS)

    def conversation(self) -> Conversation:
        toolbox = toolbox_of(self.tools)
        system = without_billing_line(text_of(self.system, toolbox))
        turns = list(to_turns(self.messages, toolbox))
        if not turns:
            raise Error("messages is empty")
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        efforts = [config.effort for config in configs if config and config.effort]
        format = self.output_config.format or self.output_format
        has_switch = "thinking" not in self.model_fields_set and any(
            name in self.chat_template_kwargs for name in THINKING_SWITCHES
        )
        return Conversation(
            [{"role": "system", "content": system}, *turns] if system else turns,
            self.tool_choice.offer(toolbox),
            format and format.schema_,
            thinking=None if has_switch else self.thinking.is_on,
            reasoning_effort=efforts[-1] if efforts else None,
            reasoning_budget=self.thinking.budget_tokens,
            kept_turns=self.context_management.kept_turns(),
            continue_final_message=turns[-1]["role"] == "assistant"
            and "tool_calls" not in turns[-1],
            template_args=self.chat_template_kwargs,
        )


class Body(ConversationBody):
    max_tokens: Annotated[int, Field(ge=1)]
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Items[str] = []  # noqa: RUF012
    cache_salt: str | None = None

    def sampling(self) -> dict[str, object]:
        named = self.model_dump(include={"temperature", "top_p", "top_k", "cache_salt"})
        return named | {"stop": self.stop_sequences}
