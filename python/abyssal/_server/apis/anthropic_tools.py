"""The tools of an Anthropic request, in OpenAI's shape."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from abyssal._chat.toolbox import Toolbox
from abyssal._chat.tools import Offer
from abyssal._server.bodies import Fields, unsupported

_HOSTED = (
    "web_search",
    "web_fetch",
    "code_execution",
    "advisor",
    "tool_search_tool",
    "mcp_toolset",
)


class ToolField(Fields):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] = []  # noqa: RUF012
    strict: bool = False
    defer_loading: bool = False

    def in_openai_shape(self) -> dict[str, Any]:
        if self.type.startswith(_HOSTED):
            return {"type": self.type}
        description, schema = self.description, self.input_schema
        if self.type not in ("custom", "function"):
            description, schema = _client_tool(self.type)
        if self.input_examples:
            examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples)
            description = "\n".join([description or "", "Examples of input:", *examples]).lstrip()
        named = {"name": self.name, "description": description}
        return named | {"parameters": schema, "strict": self.strict}


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def offer(self, toolbox: Toolbox) -> Offer:
        renamed = {"any": "required", "tool": {"function": {"name": self.name}}}
        return toolbox.offer(renamed.get(self.type, self.type), not self.disable_parallel_tool_use)


def toolbox_of(fields: Sequence[ToolField]) -> Toolbox:
    # Only Anthropic's servers could load what is deferred for their search.
    is_hosted = any(field.type.startswith("tool_search_tool") for field in fields)
    deferred = [field.name or "" for field in fields if field.defer_loading and not is_hosted]
    return Toolbox([field.in_openai_shape() for field in fields], deferred)


def _client_tool(kind: str) -> tuple[str, dict[str, Any]]:
    """Claude knows these from its training, so a request has no schema for them."""
    family, version = (
        found.groups() if (found := re.fullmatch(r"(\w+)_(\d{8})", kind)) else ("", "")
    )
    if family == "bash":
        properties = {"command": _text("The command to run."), "restart": {"type": "boolean"}}
        description = "Runs a command in a bash shell that lasts between calls, or restarts it."
        return description, {"type": "object", "properties": properties}
    if family not in ("text_editor", "memory"):
        raise unsupported("tools", f"a tool of the type {kind[:64]} needs Anthropic's own models")
    commands = ["view", "create", "str_replace", "insert"]
    properties = {
        "command": {"type": "string", "enum": commands},
        "path": _text("The absolute path of a file, or of a folder to view."),
        "view_range": {"type": "array", "items": {"type": "integer"}},
        "file_text": _text("For create: the whole file."),
        "old_str": _text("For str_replace: a text that occurs exactly once."),
        "new_str": _text("For str_replace: what takes its place."),
        "insert_line": {"type": "integer", "description": "For insert: the line before the text."},
        "insert_text": _text("For insert: the text."),
    }
    description, required = "Views, creates and edits text files.", ["command", "path"]
    if family == "memory":
        commands += ["delete", "rename"]
        properties |= {"old_path": _text("For rename."), "new_path": _text("For rename.")}
        description, required = "Keeps notes between conversations, in /memories.", ["command"]
    elif version < "20250728":
        commands += ["undo_edit"] if version < "20250429" else []
        del properties["insert_text"]
        properties["new_str"] = _text("For str_replace and insert: the new text.")
    return description, {"type": "object", "properties": properties, "required": required}


def _text(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}
