"""Reads files that anyone may have written. Every failure is an `Error` that names the file."""

import json
from pathlib import Path
from typing import Any

from abyssal._errors import Error
from abyssal._models.gguf import GgufFolder, GgufMember

Folder = Path | GgufFolder
File = Path | GgufMember

MAX_MODEL_TEXT = 64 << 20


def read_text(path: File) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from error


def read_model_text(path: File) -> str:
    if isinstance(path, Path) and path.exists():
        if not path.is_file():  # A link to a device or a pipe would never end.
            raise Error(f"{path} is not a regular file")
        if path.stat().st_size > MAX_MODEL_TEXT:
            raise Error(f"{path} is larger than the limit of {MAX_MODEL_TEXT >> 20} MiB")
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    return text


def read_json_object(path: File) -> dict[str, Any]:
    """The object in a model's JSON file, which is empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_model_text(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise Error(f"{path} must hold a JSON object")
    return value
