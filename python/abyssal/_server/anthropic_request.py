"""The body of Anthropic's /v1/messages, and the conversation that it holds."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from abyssal._chat.prompter import Conversation
from abyssal._chat.tools import Offer, make_offer
from abyssal._errors import Error
from abyssal._server.bodies import Fields, Items, Thinking
from abyssal._server.system_text import without_billing_line

_NOT_TEXT = ("image", "document")


class _Block(Fields):
    """Of any type. Those that only Anthropic's own tools make are left out of the prompt."""

    type: str
    text: str | None = None
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = {}  # noqa: RUF012
    tool_use_id: str | None = None
    content: "str | Items[_Block] | dict[str, Any]" = ""


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[_Block]


class _Tool(Fields):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Format(Fields):
    type: Literal["json_schema"]
    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class _OutputConfig(Fields):
    format: _Format | None = None


class ConversationBody(Fields):
    model: str | None = None
    messages: Items[_Message]
    system: str | Items[_Block] = ""
    tools: Items[_Tool] = []  # noqa: RUF012
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None

    def conversation(self) -> Conversation:
        if not self.messages:
            raise Error("messages is empty")
        system = without_billing_line(_text_of(self.system))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [turn for message in self.messages for turn in _turns(message)]
        last = messages[-1]
        format = self.output_config.format or self.output_format
        return Conversation(
            messages,
            self._offer(),
            format and format.schema_,
            thinking=self.thinking.is_on,
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        )

    def _offer(self) -> Offer:
        tools = [
            {
                "type": "function" if tool.type == "custom" else tool.type,
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.input_schema,
                "strict": tool.strict,
            }
            for tool in self.tools
        ]
        choice = self.tool_choice
        renamed = {"any": "required", "tool": {"function": {"name": choice.name}}}
        is_parallel = not choice.disable_parallel_tool_use
        return make_offer(tools, renamed.get(choice.type, choice.type), is_parallel)


class Body(ConversationBody):
    max_tokens: Annotated[int, Field(ge=1)]
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Items[str] = []  # noqa: RUF012

    def sampling(self) -> dict[str, object]:
        named = self.model_dump(include={"temperature", "top_p", "top_k"})
        return named | {"stop": self.stop_sequences}


def _turns(message: _Message) -> Iterator[dict[str, Any]]:
    """In OpenAI's shape, where each tool result is a message of its own."""
    blocks = [] if isinstance(message.content, str) else message.content
    turn: dict[str, Any] = {"role": message.role, "content": _text_of(message.content)}
    if message.role == "assistant":
        if reasoning := "".join(block.thinking for block in blocks):
            turn["reasoning_content"] = reasoning
        if calls := [_call(block) for block in blocks if block.type == "tool_use"]:
            turn["tool_calls"] = calls
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        if isinstance(result.content, dict):
            raise Error("the content of a tool_result must be a string or a list of blocks")
        content = _text_of(result.content, is_result=True)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if turn["content"] or not results:
        yield turn


def _call(block: _Block) -> dict[str, Any]:
    return {"id": block.id, "function": {"name": block.name, "arguments": block.input}}


def _text_of(content: str | list[_Block], is_result: bool = False) -> str:
    """An agent cannot take back a tool's result, so in one a note stands for what is not text."""
    if isinstance(content, str):
        return content
    pieces = []
    for block in content:
        if block.type in _NOT_TEXT and is_result:
            pieces.append(f"[{block.type} left out: the model reads only text]")
        elif block.type in _NOT_TEXT:
            raise Error(f"the model reads only text, and cannot take a block of type {block.type}")
        elif block.type == "text":
            if block.text is None:
                raise Error('a block of type "text" needs the field text')
            pieces.append(block.text)
    return "\n\n".join(filter(None, pieces))
