"""Anthropic's messages and their blocks, as messages in OpenAI's shape."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from abyssal._chat.toolbox import Toolbox
from abyssal._errors import Error
from abyssal._server.apis.anthropic_tools import ToolField
from abyssal._server.apis.media import stand_in
from abyssal._server.bodies import EffortLevel, Fields, Items, unsupported

_UNREADABLE = ("redacted_thinking", "fallback")  # They hold nothing that another model could read.


class _Source(Fields):
    type: str = ""
    data: str = ""
    content: "str | Items[Block]" = ""


class _ToolChange(Fields):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: ToolField | None = None


class Block(Fields):
    """With the fields of every type."""

    type: str
    text: str | None = None
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = {}  # noqa: RUF012
    tool_use_id: str | None = None
    content: "str | Items[Block] | dict[str, Any]" = ""
    is_error: bool = False
    status: str = ""
    source: str | _Source = ""
    title: str = ""
    context: str = ""
    url: str = ""
    tool_name: str = ""
    tool: _ToolChange | None = None


class TurnConfig(Fields):
    effort: EffortLevel | None = None


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block] | None = None
    output_config: TurnConfig | None = None
    clear_at: Literal["never", "next_user_message"] = "never"


def to_turns(messages: Sequence[Message], toolbox: Toolbox) -> Iterator[dict[str, Any]]:
    last_user = max((at for at, each in enumerate(messages) if each.role == "user"), default=-1)
    start = max((at for at, each in enumerate(messages) if _summary_in(each)), default=0)
    for at, message in enumerate(messages[start:], start):
        if message.content is None and message.role != "system":
            raise Error(f"messages.{at}.content: Field required")
        if message.clear_at == "never" or at > last_user:
            yield from _turns(message, toolbox)


def text_of(content: str | Sequence[Block], toolbox: Toolbox, is_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    pieces = []
    for block in content:
        text = _text_of(block, toolbox, is_result)
        pieces.append(stand_in(block.type, is_result) if text is None else text)
    return "\n\n".join(filter(None, pieces))


def _summary_in(message: Message) -> bool:
    """It stands for all the messages before it."""
    blocks = message.content if isinstance(message.content, list) else []
    return any(block.type == "compaction" and block.content for block in blocks)


def _turns(message: Message, toolbox: Toolbox) -> Iterator[dict[str, Any]]:
    """Each tool result is a message of its own."""
    content = message.content or ""
    own = ("thinking", "tool_use") if message.role == "assistant" else ("tool_result",)
    apart = [] if isinstance(content, str) else [each for each in content if each.type in own]
    results = [_result(block, toolbox) for block in apart if block.type == "tool_result"]
    rest = content if isinstance(content, str) else [b for b in content if b.type not in own]
    turn: dict[str, Any] = {"role": message.role, "content": text_of(rest, toolbox)}
    if reasoning := "".join(block.thinking for block in apart):
        turn["reasoning_content"] = reasoning
    if calls := [_call(block) for block in apart if block.type == "tool_use"]:
        turn["tool_calls"] = calls
    yield from results
    if turn["content"] or not (results or message.role == "system"):
        yield turn


def _call(block: Block) -> dict[str, Any]:
    return {"id": block.id, "function": {"name": block.name, "arguments": block.input}}


def _result(block: Block, toolbox: Toolbox) -> dict[str, Any]:
    if isinstance(block.content, dict):
        raise Error("the content of a tool_result must be a string or a list of blocks")
    if block.status == "running":
        raise unsupported("status", "send a tool's result once it has ended")
    text = text_of(block.content, toolbox, is_result=True)
    if block.is_error or block.status == "failed":
        text = f"The call failed.\n{text}" if text else "The call failed."
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}


def _text_of(block: Block, toolbox: Toolbox, is_result: bool) -> str | None:
    """None for what has no text."""
    match block:
        case Block(type="text"):
            if block.text is None:
                raise Error('a block of type "text" needs the field text')
            return block.text
        case Block(type="document", source=_Source(type="text" | "content") as source):
            body = source.data or text_of(source.content, toolbox, is_result)
            return _lines(block.title, block.context, body)
        case Block(type="search_result", source=str(source), content=str() | list() as content):
            return _lines(block.title, source, text_of(content, toolbox, is_result))
        case Block(type="web_search_result"):
            return _lines(block.title, block.url)
        case Block(type="compaction", content=str(summary)):
            return summary
        case Block(type="tool_reference"):
            return toolbox.load(block.tool_name)
        case Block(type="tool_addition", tool=_ToolChange(definition=ToolField() as definition)):
            return toolbox.add(definition.in_openai_shape())
        case Block(type="tool_addition", tool=_ToolChange() as tool):
            return toolbox.load(tool.name)
        case Block(type="tool_removal", tool=_ToolChange() as tool):
            return toolbox.remove(tool.name)
        # What another provider's own tools did, in a conversation that began there.
        case Block(type="server_tool_use" | "mcp_tool_use"):
            return f"[Called {block.name} with {json.dumps(block.input, ensure_ascii=False)}]"
        case Block(type=kind, content=content) if kind.endswith("_tool_result"):
            if isinstance(content, dict):
                return f"[Result: {json.dumps(content, ensure_ascii=False)}]"
            return f"[Result: {text_of(content, toolbox, is_result=True)}]"
    return "" if block.type in _UNREADABLE else None


def _lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))
