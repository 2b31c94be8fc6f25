"""The tools of the Responses API. A model knows only functions, so each becomes one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic

from abyssal._chat.toolbox import Toolbox
from abyssal._chat.tools import MAX_TOOLS, Offer
from abyssal._errors import Error
from abyssal._server.bodies import Fields, Items, unsupported

SEARCH = "tool_search"
INPUT = "input"
"""The one argument of a custom tool."""

# The client runs these, but only OpenAI's models know their arguments.
_BUILT_IN = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")
_USUAL_NAMESPACE = "functions"


class _InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class ToolField(Fields):
    """With the fields of every type. Unknown ones are kept, since a response repeats its tools."""

    model_config = pydantic.ConfigDict(extra="allow")
    type: str
    name: Annotated[str, pydantic.Field(max_length=256)] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: _InputFormat = _InputFormat(type="text")
    tools: "Items[ToolField]" = []  # noqa: RUF012
    defer_loading: bool = False
    execution: Literal["server", "client"] = "server"

    @property
    def is_hosted(self) -> bool:
        """The provider would run it."""
        if self.type in _BUILT_IN:
            raise unsupported("tools", f"a tool of the type {self.type} needs OpenAI's own models")
        if self.type == SEARCH:
            return self.execution == "server"
        return self.type not in ("function", "custom", "namespace")


class _Named(Fields):
    type: str
    name: str = ""
    namespace: str | None = None

    def in_chat_shape(self) -> dict[str, Any]:
        if self.type not in ("function", "custom", SEARCH):
            raise unsupported("tool_choice", f"this server has no {self.type[:64]}")
        name = SEARCH if self.type == SEARCH else function_name(self.name, self.namespace)
        return {"function": {"name": name}}


class ToolChoice(_Named):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[_Named], pydantic.Field(max_length=MAX_TOOLS)] = []  # noqa: RUF012

    def in_chat_shape(self) -> dict[str, Any]:
        if self.type != "allowed_tools":
            return super().in_chat_shape()
        tools = [each.in_chat_shape() for each in self.tools]
        return {"allowed_tools": {"mode": self.mode, "tools": tools}}


@dataclass(frozen=True)
class Callee:
    """A tool as its client knows it."""

    type: str
    name: str
    namespace: str | None


class Functions:
    def __init__(self, fields: Sequence[ToolField]) -> None:
        self.callees: dict[str, Callee] = {}
        """By the names that the model sees."""
        entries = list(self._entries(fields))
        # Only a search that the client runs can load a tool.
        can_load = any(callee.type == SEARCH for callee in self.callees.values())
        deferred = [entry["name"] for entry in entries if can_load and entry.get("defer_loading")]
        self._toolbox = Toolbox(entries, deferred)

    def add(self, fields: Sequence[ToolField]) -> str:
        """The text that describes them."""
        return "\n\n".join(
            self._toolbox.add(entry) if "name" in entry else self._toolbox.load(entry["type"])
            for entry in self._entries(fields)
        )

    def offer(self, choice: str | ToolChoice, parallel: bool) -> Offer:
        usual = choice if isinstance(choice, str) else choice.in_chat_shape()
        return self._toolbox.offer(usual, parallel)

    def _entries(self, fields: Sequence[ToolField]) -> Iterator[dict[str, Any]]:
        for field in fields:
            if field.is_hosted:
                yield {"type": field.type}
            elif field.type != "namespace":
                yield self._function(field, None, "")
            else:
                namespace = _name_of(field)
                about = field.description and f"About all tools in {namespace}: {field.description}"
                for index, member in enumerate(field.tools):
                    if member.type not in ("function", "custom"):
                        raise Error("a namespace may hold only function and custom tools")
                    yield self._function(member, namespace, None if index else about)

    def _function(
        self, field: ToolField, namespace: str | None, about: str | None
    ) -> dict[str, Any]:
        callee = Callee(field.type, SEARCH if field.type == SEARCH else _name_of(field), namespace)
        name = function_name(callee.name, namespace)
        if self.callees.setdefault(name, callee) != callee:
            raise Error(f"tools has two different tools named {name}")
        is_custom = field.type == "custom"
        return {
            "name": name,
            "description": "\n\n".join(filter(None, [field.description, about])) or None,
            "parameters": _one_text(field.format) if is_custom else field.parameters,
            "strict": field.strict,
            "defer_loading": field.defer_loading,
        }


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace and namespace != _USUAL_NAMESPACE else name


def _name_of(field: ToolField) -> str:
    if not field.name:
        raise Error(f"a tool of the type {field.type} needs the field name")
    return field.name


def _one_text(format: _InputFormat) -> dict[str, Any]:
    description = "The tool's whole input, as plain text."
    if format.type == "grammar":
        description += f" It must match this {format.syntax} grammar:\n{format.definition}"
    properties = {INPUT: {"type": "string", "description": description}}
    closed = {"required": [INPUT], "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed
