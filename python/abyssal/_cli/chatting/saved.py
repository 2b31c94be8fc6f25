"""Conversations in files."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abyssal import _arguments
from abyssal._cli.chatting import private_files
from abyssal._cli.text_input import MOST_TEXT, read_text
from abyssal._errors import Error

Message = dict[str, Any]

FORMAT = "abyssal-conversation"
VERSION = 1
_ROLES = ("system", "user", "assistant")


def save(path: Path, messages: Sequence[Message]) -> None:
    saved = {"format": FORMAT, "version": VERSION, "messages": messages}
    text = json.dumps(saved, ensure_ascii=False, indent=2) + "\n"
    if len(text) > MOST_TEXT:
        raise Error(f"the conversation is longer than the limit of {MOST_TEXT:,} characters")
    try:
        if path.exists():
            _require_replaceable(path)
        private_files.replace(path, _arguments.text("the conversation", text).encode())
    except OSError as error:
        raise Error(f"{path} was not saved: {error.strerror}") from error


def load(path: Path) -> list[Message]:
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe might never end.
        raise Error(f"{path} is not a regular file")
    try:
        saved = json.loads(read_text(os.path.abspath(path)))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not a saved conversation, nor valid JSON: {error}") from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise Error(f'{path} is not a saved conversation: it lacks "format": "{FORMAT}"')
    version = _arguments.integer(f"the version in {path}", saved.get("version"))
    if version != VERSION:
        raise Error(f"{path} has version {version}, and this abyssal reads only {VERSION}")
    messages = _arguments.items(f"the messages in {path}", saved.get("messages"), "a list")
    return [_message(f"message {n} in {path}", each) for n, each in enumerate(messages, 1)]


def _require_replaceable(path: Path) -> None:
    try:
        load(path)
    except Error:
        raise Error(
            f"{path} exists, and is not a conversation that /load can read: choose another name"
        ) from None


def _message(name: str, message: object) -> Message:
    if not isinstance(message, dict):
        raise _arguments.wrong(name, "an object", message)
    if (role := message.get("role")) not in _ROLES:
        raise _arguments.wrong(f"the role of {name}", "system, user or assistant", role)
    if unknown := message.keys() - {"role", "content", "reasoning_content"}:
        raise Error(f"{name} has the unknown field {min(unknown)!r}")
    _arguments.text(f"the content of {name}", message.get("content"))
    _arguments.text(f"the reasoning_content of {name}", message.get("reasoning_content", ""))
    return message
