"""The body of OpenAI's /v1/chat/completions, and the conversation that it holds."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AliasChoices, Field

from abyssal._chat.composer import Conversation
from abyssal._chat.habits import THINKING_SWITCHES
from abyssal._chat.tools import make_offer
from abyssal._errors import Error
from abyssal._server.apis.media import stand_in
from abyssal._server.apis.openai_common import CompletionBody, TopCount
from abyssal._server.apis.system_text import without_billing_line
from abyssal._server.bodies import EffortLevel, Fields, Items, Thinking, Unsupported, unsupported

_Value = TypeVar("_Value")
_Schema = dict[str, Any]
_BUDGETS = AliasChoices(
    "thinking_token_budget", "thinking_budget", "thinking_budget_tokens", "reasoning_budget_tokens"
)


class _Part(Fields):
    type: str
    text: str = ""
    refusal: str = ""

    def as_text(self, is_result: bool) -> str:
        if self.type not in ("text", "refusal"):
            return stand_in(self.type, is_result)
        return self.text or self.refusal


class _Function(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(Fields):
    id: str | None = None
    function: _Function


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    prefix: Annotated[bool, Field(validation_alias=AliasChoices("prefix", "partial"))] = False
    """DeepSeek's and Moonshot's ways to have a last message continued."""
    unsupported: ClassVar[Unsupported] = {
        "function_call": (),
        "audio": (),
        "images": ([],),
        "tools": ([],),
    }

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"content", "refusal", "prefix"})
        if isinstance(self.content, list):
            is_result = self.role == "tool"
            message["content"] = "\n".join(part.as_text(is_result) for part in self.content)
        elif self.content is not None or self.role == "assistant":
            message["content"] = self.content or self.refusal or ""
        if self.role in ("system", "developer") and "content" in message:
            message |= {"role": "system", "content": without_billing_line(message["content"])}
        return message


class _NamedSchema(Fields):
    schema_: Annotated[dict[str, Any], Field(alias="schema")] = {}  # noqa: RUF012
    strict: bool = False


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema_: Annotated[_Schema | None, Field(alias="schema")] = None  # llama.cpp's.

    def schema_to_follow(self) -> _Schema | None:
        if self.type == "text" or (self.schema_ is not None and self.json_schema is None):
            return self.schema_
        if self.type == "json_object":
            return {"type": "object"}
        if self.json_schema is None:
            raise Error('a response_format of type "json_schema" needs the field json_schema')
        return self.json_schema.schema_


class _StructuredOutputs(Fields):
    """vLLM's."""

    json_: Annotated[_Schema | None, Field(alias="json")] = None
    json_object: bool = False
    unsupported: ClassVar[Unsupported] = dict.fromkeys(
        ("regex", "choice", "grammar", "structural_tag"), ()
    )


class _Reasoning(Fields):
    """OpenRouter's."""

    enabled: bool | None = None
    effort: EffortLevel | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None


class ConversationBody(Fields):
    messages: Items[Message]
    tools: Items[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    reasoning_effort: EffortLevel | None = None
    thinking: Thinking | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    # Other servers' names for the same things.
    reasoning: _Reasoning = _Reasoning()
    enable_thinking: bool | None = None
    thinking_budget: Annotated[int | None, Field(validation_alias=_BUDGETS)] = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    json_schema: _Schema | None = None
    guided_json: _Schema | None = None
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("functions", "documents"), ([],)),
        **dict.fromkeys(("chat_template", "previous_response_id", "conversation"), ("",)),
        "function_call": ("none", "auto"),
        "web_search_options": (),
        "verbosity": ("medium",),
    }

    def conversation(self) -> Conversation:
        thinking, effort = self.thinking, self.reasoning_effort or self.reasoning.effort
        budgets = (thinking.budget_tokens if thinking else None, self.reasoning.max_tokens)
        budget = _first(*budgets, self.thinking_budget)
        arguments = dict(self.chat_template_kwargs)
        if self.add_generation_prompt is not None:
            arguments["add_generation_prompt"] = self.add_generation_prompt
        named = self.response_format.json_schema
        is_prefix = any(last.prefix for last in self.messages[-1:])
        return Conversation(
            [message.for_template() for message in self.messages],
            make_offer(self.tools, self.tool_choice, self.parallel_tool_calls),
            self._schema(),
            strict_schema=named is not None and named.strict,
            thinking=self._thinks(effort),
            reasoning_effort=effort,
            reasoning_budget=None if budget is None or budget < 0 else budget,
            kept_turns=None if thinking and not thinking.clear_thinking else 1,
            continue_final_message=self.continue_final_message or is_prefix,
            template_args=arguments,
        )

    def _schema(self) -> _Schema | None:
        structured = self.structured_outputs
        asked = [self.response_format.schema_to_follow(), self.json_schema, self.guided_json]
        asked += [structured.json_, {"type": "object"} if structured.json_object else None]
        if any(schema not in (None, _first(*asked)) for schema in asked):
            raise Error("the request gives the reply more than one schema")
        return _first(*asked)

    def _thinks(self, effort: EffortLevel | None) -> bool | None:
        """Clients have DeepSeek's switch, vLLM's, Qwen's, OpenRouter's or OpenAI's."""
        in_template = (self.chat_template_kwargs.get(name) for name in THINKING_SWITCHES)
        return _first(
            self.thinking.is_on if self.thinking else None,
            *(switch for switch in in_template if isinstance(switch, bool)),
            self.enable_thinking,
            self.reasoning.enabled,
            None if effort is None else effort != "none",
            True if self.reasoning.max_tokens else None,
        )


class Body(ConversationBody, CompletionBody):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    unsupported: ClassVar[Unsupported] = {
        **ConversationBody.unsupported,
        **CompletionBody.unsupported,
        **dict.fromkeys(("echo", "add_special_tokens"), (False,)),
        "audio": (),
        "modalities": (["text"], []),
    }

    def sampling(self) -> dict[str, object]:
        is_asked = self.logprobs or self.top_logprobs > 0
        return super().sampling() | {"logprobs": self.top_logprobs if is_asked else None}

    def conversation(self) -> Conversation:
        conversation = super().conversation()
        if self.add_generation_prompt is False and not conversation.continue_final_message:
            raise unsupported("add_generation_prompt", "see continue_final_message")
        return conversation


def _first(*values: _Value | None) -> _Value | None:
    return next((value for value in values if value is not None), None)
