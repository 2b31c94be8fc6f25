"""A model's chat template: where it is kept, and what it is given."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from abyssal._arguments import items, optional, text, wrong
from abyssal._errors import Error
from abyssal._models.files import File, Folder, read_json_object, read_model_text
from abyssal._sandbox.pool import Pool, SandboxError
from abyssal._text.built_in import built_in_format
from abyssal._text.config import CONFIG_FILE, read_tokenizer_config
from abyssal._text.tags import OPEN_END

_JINJA_FILE = "chat_template.jinja"


class ChatTemplate:
    def __init__(
        self, origin: File | Folder, write: Callable[[dict[str, Any]], str], source: str = ""
    ) -> None:
        """`write` makes a prompt of a template's variables."""
        self._origin = origin
        self._write = write
        self._source = source

    def names(self, word: str) -> bool:
        """Whether its source has `word` as a string."""
        return f"'{word}'" in self._source or f'"{word}"' in self._source

    def render(
        self, messages: object, continue_final_message: bool = False, arguments: object = None
    ) -> str:
        """The prompt for a new reply, or for the rest of the final message."""
        conversation = checked_messages(messages)
        if arguments is None:
            arguments = {}
        if not isinstance(arguments, Mapping):
            raise wrong("template_args", "a dict", arguments)
        variables = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": not continue_final_message,
            **arguments,
            "messages": conversation,
        }
        if not continue_final_message:
            return self._write(variables)

        final = conversation[-1]
        final["content"] = text("the content to continue", final.get("content")) + OPEN_END + " "
        prompt, mark, rest = self._write(variables).rpartition(OPEN_END)
        if not mark:
            raise Error(f"{self._origin}: the chat template drops the message to continue")
        trims_messages = not rest.startswith(" ")
        return prompt.rstrip() if trims_messages else prompt


class _Jinja:
    def __init__(self, path: File, sources: dict[str, str], tokens: dict[str, str]) -> None:
        self._path = path
        self._sources = sources
        self._tokens = tokens
        self._renderers = Pool("render.py")

    def __call__(self, variables: dict[str, Any]) -> str:
        uses_tools = variables["tools"] is not None and "tool_use" in self._sources
        source = self._sources["tool_use" if uses_tools else "default"]
        try:
            request = json.dumps([source, self._tokens | variables])
        except (TypeError, ValueError, RecursionError) as error:
            raise Error(f"messages and template_args must hold only JSON values: {error}") from None
        try:
            return str(self._renderers.ask(request))
        except SandboxError as error:
            raise Error(f"{self._path}: the chat template failed: {error}") from error


def load_chat_template(folder: Folder) -> ChatTemplate | None:
    path, sources = _find_sources(folder)
    source = sources.get("default", "")
    # Only a template in a file of its own is sure to be somebody's choice.
    if path != folder / _JINJA_FILE and (write := built_in_format(folder, source)):
        return ChatTemplate(folder, write)
    if path is None:
        return None
    return ChatTemplate(path, _Jinja(path, sources, read_tokenizer_config(folder).named), source)


def _find_sources(folder: Folder) -> tuple[File | None, dict[str, str]]:
    for name in (_JINJA_FILE, CONFIG_FILE, "chat_template.json"):
        path = folder / name
        if not path.exists():
            continue
        is_json = name.endswith(".json")
        entry = read_json_object(path).get("chat_template") if is_json else read_model_text(path)
        if entry:
            return path, _by_name(path, entry)
    return None, {}


def _by_name(path: File, entry: object) -> dict[str, str]:
    if isinstance(entry, str):
        return {"default": entry}
    sources = {}
    for named in entry if isinstance(entry, list) else [entry]:
        match named:
            case {"name": str(name), "template": str(source)}:
                sources[name] = source
            case _:
                raise Error(f"{path}: chat_template must be a string or a list of named templates")
    if "default" not in sources:
        raise Error(f'{path}: chat_template has no template named "default"')
    return sources


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """Copies of the messages. A template would silently render a missing field as nothing."""
    checked = []
    for index, message in enumerate(items("messages", messages, "a list of messages")):
        name = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise wrong(name, 'a dict with "role" and "content"', message)
        text(f"the role of {name}", message.get("role"))
        copy = dict(message)
        calls = copy.pop("tool_calls", None)
        if calls := [] if calls is None else items(f"the tool_calls of {name}", calls, "a list"):
            copy["tool_calls"] = calls
        content = message.get("content")
        if not isinstance(content, list) and not (content is None and calls):
            text(f"the content of {name}", content)
        for key in ("name", "reasoning", "reasoning_content"):
            optional(text, f"the {key} of {name}", message.get(key))
        checked.append(copy)
    if not checked:
        raise Error("messages is empty")
    return checked
