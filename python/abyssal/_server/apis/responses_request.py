"""The body of OpenAI's /v1/responses, and the conversation that it holds."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from abyssal._chat.composer import Conversation
from abyssal._errors import Error
from abyssal._server.apis.openai_common import SamplingBody
from abyssal._server.apis.responses_items import Effort, Item, opening_tools, to_messages
from abyssal._server.apis.responses_tools import Callee, Functions, ToolChoice, ToolField
from abyssal._server.apis.system_text import without_billing_line
from abyssal._server.bodies import Fields, Items, Unsupported, unsupported

_LOGPROBS = "message.output_text.logprobs"
_Summary = Literal["auto", "concise", "detailed"]
# A response repeats these fields of its request.
_REPEATED = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"}
_REPEATED |= {"previous_response_id", "max_output_tokens", "temperature", "top_p", "metadata"}
_REPEATED |= {"store"}


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None
    strict: bool = False

    def schema_to_follow(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if self.schema_ is None:
            raise Error('a text.format of the type "json_schema" needs the field schema')
        return self.schema_


class _Text(Fields):
    format: _Format = _Format(type="text")


class _Reasoning(Effort):
    summary: _Summary | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class _CacheOptions(Fields):
    unsupported: ClassVar[Unsupported] = {"prewarm": (False,)}


class ConversationBody(Fields):
    input: str | Items[Item] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Items[ToolField] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("conversation", "prompt", "moderation"), ()),
        # A chat's names for input, text.format and reasoning.effort.
        **dict.fromkeys(("messages", "response_format", "reasoning_effort"), ()),
        "context_management": ([],),
        "truncation": ("disabled",),
    }

    def new_items(self) -> list[Item]:
        return (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    def conversation(self, items: Sequence[Item]) -> tuple[Conversation, Mapping[str, Callee]]:
        """`items` are those of the previous response too."""
        tools, rest = opening_tools(items)
        functions = Functions([*self.tools, *tools])
        messages = list(to_messages(rest, functions))
        if not messages:
            raise Error("input is empty")
        if instructions := without_billing_line(self.instructions or ""):
            messages.insert(0, {"role": "system", "content": instructions})
        efforts = (each.reasoning.effort for each in reversed(items))
        effort = next(filter(None, efforts), self.reasoning.effort)
        # An agent would otherwise wait for all its last loop again, at each new question.
        context = self.reasoning.context
        keeps_all = context == "all_turns" or (context == "auto" and bool(functions.callees))
        conversation = Conversation(
            messages,
            functions.offer(self.tool_choice, self.parallel_tool_calls),
            self.text.format.schema_to_follow(),
            strict_schema=self.text.format.strict,
            thinking=True if self.reasoning.summary and effort is None else None,
            reasoning_effort=effort,
            kept_turns=None if keeps_all else 1,
            template_args=self.chat_template_kwargs,
        )
        return conversation, functions.callees


class Body(ConversationBody, SamplingBody):
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False
    store: bool = True
    include: Items[str] = []  # noqa: RUF012
    metadata: Annotated[dict[str, str], Field(max_length=16, fail_fast=True)] = {}  # noqa: RUF012
    prompt_cache_options: _CacheOptions = _CacheOptions()
    unsupported: ClassVar[Unsupported] = {
        **ConversationBody.unsupported,
        **SamplingBody.unsupported,
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), ()),
        "background": (False,),
        "top_logprobs": (0,),
        "n": (1,),
    }

    def sampling(self) -> dict[str, object]:
        if _LOGPROBS in self.include:
            raise unsupported("include", f"leave out {_LOGPROBS}, or use /v1/chat/completions")
        return super().sampling()

    def repeated(self) -> dict[str, Any]:
        """The settings, as a response tells them."""
        usual = self.model_dump(include=_REPEATED - self.model_fields_set, exclude={"text"})
        given = self.model_dump(mode="json", include=_REPEATED, exclude_unset=True, by_alias=True)
        text = {"format": {"type": "text"}} | given.get("text", {})
        return usual | given | {"text": text}
