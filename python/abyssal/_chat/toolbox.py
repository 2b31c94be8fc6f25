"""A conversation's tools: those listed at its start, and those that its messages bring."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from abyssal._chat.tools import MAX_TOOLS, Offer, Tool, make_offer, read_tool
from abyssal._errors import Error


class Toolbox:
    """A deferred tool is described where it is loaded, so that the prompt before it stays."""

    def __init__(self, entries: Sequence[Mapping[str, Any]], deferred: Iterable[str]) -> None:
        """`entries` are in OpenAI's shape, with no `function` around their fields."""
        self._entries = list(entries)
        self._tools = dict(make_offer(self._entries, None, parallel=True).tools)
        self._deferred = set(deferred)
        if self._deferred >= self._tools.keys():  # Nothing would show the model how to call.
            self._deferred.clear()
        self._listed = [tool for name, tool in self._tools.items() if name not in self._deferred]
        self._added: dict[str, Mapping[str, Any]] = {}
        self._described: set[str] = set()
        self._removed: set[str] = set()

    def load(self, name: str) -> str:
        """The text that describes it."""
        if name not in self._tools:
            return f"The tool {name} is not available."
        self._described.add(name)
        self._removed.discard(name)
        function = json.dumps(self._tools[name].definition()["function"], ensure_ascii=False)
        return f"This tool can now be called: {function}"

    def add(self, entry: Mapping[str, Any]) -> str:
        tool = read_tool("an added tool", entry)
        self._added[tool.name], self._tools[tool.name] = entry, tool
        if len(self._tools) > MAX_TOOLS:
            raise Error(f"the messages bring too many tools: the limit is {MAX_TOOLS}")
        return self.load(tool.name)

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"The tool {name} is no longer available."

    def offer(self, choice: object, parallel: bool) -> Offer:
        """From OpenAI's `tool_choice` and `parallel_tool_calls`."""
        first = [entry for entry in self._entries if entry.get("name") not in self._added]
        known = [*first, *self._added.values()]
        entries = [entry for entry in known if entry.get("name") not in self._removed]
        offer = make_offer(entries, choice, parallel)
        # A removed tool stays in the list, since a later message tells of its removal.
        shown = offer.tools.keys() | self._removed
        listed = tuple(tool for tool in self._listed if tool.name in shown)
        unseen = self._deferred - self._described
        required: tuple[Tool, ...] = tuple(t for t in offer.required if t.name not in unseen)
        if offer.required and not required:
            return dataclasses.replace(offer, listed=(*listed, *offer.required))
        return dataclasses.replace(offer, listed=listed or offer.listed, required=required)
