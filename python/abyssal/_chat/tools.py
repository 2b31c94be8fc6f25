"""The tools that a request offers, and which of them the reply may or must call."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from abyssal._arguments import flag, items, optional, text, wrong
from abyssal._errors import Error

MAX_TOOLS = 1024

# Every syntax writes the name bare, so it cannot hold what would end it.
_NAME = re.compile(r'[^\s"<>{`]{1,256}')


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Mapping[str, Any] | None
    strict: bool

    def definition(self, whole: bool = False) -> dict[str, Any]:
        """As templates expect it, with the keys in the order that models were trained on.

        If `whole`, a field that is absent is given as empty.
        """
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        empty = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
        given = {key: value for key, value in fields.items() if value is not None}
        function = empty | given if whole else given
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Offer:
    tools: Mapping[str, Tool]
    """Those that the reply may call, by name."""
    required: tuple[Tool, ...] = ()
    """The reply must call one of these, if there are any."""
    max_calls: int | None = None
    listed: tuple[Tool, ...] = ()
    """Those that the start of the prompt describes. The messages may bring others."""
    unavailable: tuple[str, ...] = ()
    """The names of tools that a provider would run itself, such as web search."""

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.max_calls != 0

    @property
    def is_enforced(self) -> bool:
        """A grammar holds the calls."""
        has_strict_tool = self.max_calls != 0 and any(tool.strict for tool in self.tools.values())
        return bool(self.required) or has_strict_tool


def make_offer(tools: object, choice: object, parallel: bool) -> Offer:
    """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
    listed = [] if tools is None else items("tools", tools, "a list of tools")
    if len(listed) > MAX_TOOLS:
        raise Error(f"there are {len(listed)} tools, and the limit is {MAX_TOOLS}")
    by_name = _by_name("tools", listed)
    hosted = tuple(dict.fromkeys(filter(None, map(_hosted_type, listed))))
    if hosted and not by_name:  # The model would invent what it was asked to look up.
        raise Error(f"this server runs no tools itself, and so has no {hosted[0]}")
    offer = _chosen(by_name, choice, None if parallel else 1)
    return dataclasses.replace(offer, listed=tuple(offer.tools.values()), unavailable=hosted)


def _chosen(by_name: Mapping[str, Tool], choice: object, max_calls: int | None) -> Offer:
    match choice if isinstance(choice, str | Mapping | None) else ...:
        case None | "auto":
            return Offer(by_name, max_calls=max_calls)
        case "none":
            return Offer(by_name, max_calls=0)
        case "required":
            if not by_name:
                raise Error("tool_choice requires a call, but tools has no function")
            return Offer(by_name, tuple(by_name.values()), max_calls)
        case {"function": {"name": str(name)}}:
            if name not in by_name:
                raise wrong("the function of tool_choice", "one of tools", name)
            return Offer(by_name, (by_name[name],), 1)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(entries)}}:
            allowed = _by_name("tool_choice.allowed_tools.tools", entries)
            if unknown := allowed.keys() - by_name.keys():
                raise wrong("each function of tool_choice", "one of tools", min(unknown))
            subset = {name: tool for name, tool in by_name.items() if name in allowed}
            return _chosen(subset, mode, max_calls)
    expected = (
        '"auto", "none", "required", {"function": {"name": ...}} or '
        '{"allowed_tools": {"mode": ..., "tools": [...]}}'
    )
    raise wrong("tool_choice", expected, choice)


def _by_name(name: str, entries: Iterable[object]) -> dict[str, Tool]:
    by_name: dict[str, Tool] = {}
    for index, entry in enumerate(entries):
        if _hosted_type(entry) is None:
            tool = read_tool(f"{name}[{index}]", entry)
            if by_name.setdefault(tool.name, tool) != tool:
                raise Error(f"{name} has two different tools named {tool.name}")
    return by_name


def _hosted_type(entry: object) -> str | None:
    kind = entry.get("type") if isinstance(entry, Mapping) else None
    return kind[:64] if isinstance(kind, str) and kind not in ("function", "custom", "") else None


def read_tool(name: str, entry: object) -> Tool:
    if not isinstance(entry, Mapping):
        raise wrong(name, "an object", entry)
    if optional(text, f"the type of {name}", entry.get("type")) not in (None, "function"):
        raise wrong(f"the type of {name}", '"function", with a JSON schema', entry["type"])
    function = entry.get("function", entry)
    if not isinstance(function, Mapping):
        raise wrong(f"the function of {name}", "an object", function)
    if not _NAME.fullmatch(text(f"the name of {name}", function.get("name"))):
        expected = "1 to 256 characters with no space, quote, brace or angle bracket"
        raise wrong(f"the name of {name}", expected, function["name"])
    parameters = function.get("parameters")
    if parameters is not None and not isinstance(parameters, Mapping):
        raise wrong(f"the parameters of {name}", "a JSON schema", parameters)
    return Tool(
        function["name"],
        optional(text, f"the description of {name}", function.get("description")),
        parameters,
        optional(flag, f"strict of {name}", function.get("strict")) or False,
    )
