"""The items of the Responses API, as a chat's messages."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import pydantic

from abyssal._errors import Error
from abyssal._server.apis.media import stand_in
from abyssal._server.apis.responses_tools import INPUT, SEARCH, Functions, ToolField, function_name
from abyssal._server.apis.system_text import without_billing_line
from abyssal._server.bodies import EffortLevel, Fields, Items, Unsupported, unsupported

# By an item's type, the fields that it must have.
_CALLS = {
    "function_call": ("call_id", "name", "arguments"),
    "custom_tool_call": ("call_id", "name", "input"),
    "tool_search_call": ("arguments",),
}
_RESULTS = {
    "function_call_output": ("call_id", "output"),
    "custom_tool_call_output": ("call_id", "output"),
    "tool_search_output": ("tools",),
}
_REQUIRED = {
    **_CALLS,
    **_RESULTS,
    "message": ("role", "content"),
    "reasoning": (),
    "additional_tools": ("tools",),
    "configuration_update": (),
}
_TEXTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class _Part(Fields):
    type: str
    text: str | None = None
    refusal: str = ""

    def as_text(self, is_result: bool) -> str:
        if self.type not in _TEXTS:
            return self.refusal if self.type == "refusal" else stand_in(self.type, is_result)
        if self.text is None:
            raise Error(f"a part of the type {self.type} needs the field text")
        return self.text


class Effort(Fields):
    effort: EffortLevel | None = None
    unsupported: ClassVar[Unsupported] = {"mode": ("standard",), "experimental": ({},)}


class Item(Fields):
    """With the fields of every type."""

    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | Items[_Part] = ""
    summary: Items[_Part] = []  # noqa: RUF012
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | Items[_Part] = ""
    tools: Items[ToolField] = []  # noqa: RUF012
    reasoning: Effort = Effort()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_type(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if not isinstance(kind := "message" if given.get("type") is None else given["type"], str):
            return given
        if kind not in _REQUIRED:
            raise unsupported("input", f"this server cannot read an item of the type {kind[:64]}")
        if missing := [name for name in _REQUIRED[kind] if given.get(name) is None]:
            raise Error(f"an input item of the type {kind} needs the field {missing[0]}")
        if kind == "configuration_update" and (given.get("text") or given.get("tools")):
            raise unsupported("input", "a configuration_update may change only the effort")
        return given

    @property
    def is_the_models(self) -> bool:
        return self.type in (*_CALLS, "reasoning") or self.role == "assistant"


def opening_tools(items: Sequence[Item]) -> tuple[list[ToolField], list[Item]]:
    """Those that items bring before anybody has spoken, and the other items."""
    opening = list(itertools.takewhile(lambda item: item.role in ("system", "developer"), items))
    tools = [tool for item in opening if item.type == "additional_tools" for tool in item.tools]
    others = [item for item in opening if item.type != "additional_tools"]
    return tools, [*others, *items[len(opening) :]]


def to_messages(items: Sequence[Item], functions: Functions) -> Iterator[dict[str, Any]]:
    call_ids: set[str | None] = set()
    spoken = (item for item in items if item.type != "configuration_update")
    for is_reply, run in itertools.groupby(spoken, lambda item: item.is_the_models):
        if is_reply:
            reply = _reply(list(run))
            call_ids = {call["id"] for call in reply.get("tool_calls", ())}
            yield reply
        else:
            yield from _between_replies(run, call_ids, functions)


def _reply(items: Sequence[Item]) -> dict[str, Any]:
    texts = (_text(item.content) for item in items if item.type == "message")
    reply: dict[str, Any] = {"role": "assistant", "content": _joined(texts)}
    # Of another provider's reasoning, only the summary can be read.
    thoughts = (_text(item.content or item.summary) for item in items if item.type == "reasoning")
    if reasoning := _joined(thoughts):
        reply["reasoning_content"] = reasoning
    if calls := [_call(item) for item in items if item.type in _CALLS]:
        reply["tool_calls"] = calls
    return reply


def _call(item: Item) -> dict[str, Any]:
    name = SEARCH if item.type == "tool_search_call" else function_name(item.name, item.namespace)
    arguments = {INPUT: item.input} if item.type == "custom_tool_call" else item.arguments
    return {"id": item.call_id, "function": {"name": name, "arguments": arguments}}


def _between_replies(
    items: Iterable[Item], call_ids: set[str | None], functions: Functions
) -> Iterator[dict[str, Any]]:
    results: dict[str | None, list[str]] = {}  # A tool may report more than once.
    others = []
    for item in items:
        if item.type == "additional_tools":
            others.append({"role": "system", "content": functions.add(item.tools)})
        elif item.type == "message" and item.role == "user":
            others.append({"role": "user", "content": _text(item.content)})
        elif item.type == "message":
            others.append({"role": "system", "content": without_billing_line(_text(item.content))})
        elif item.call_id not in call_ids:
            raise Error(
                f"the {item.type} of {str(item.call_id)[:100]!r} answers no call of the reply "
                "before it: send that reply too, or its id as previous_response_id"
            )
        elif item.type == "tool_search_output":
            found = functions.add(item.tools) or "No tool was found."
            results.setdefault(item.call_id, []).append(found)
        else:
            results.setdefault(item.call_id, []).append(_text(item.output, is_result=True))
    for call_id, texts in results.items():
        yield {"role": "tool", "tool_call_id": call_id, "content": _joined(texts)}
    yield from others


def _text(content: str | Sequence[_Part], is_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    return _joined(part.as_text(is_result) for part in content)


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
