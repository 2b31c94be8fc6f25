"""A GGUF file as the folder of text files that its keys amount to."""

import functools
from dataclasses import dataclass
from pathlib import Path

from abyssal import _core


class GgufFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __truediv__(self, name: str) -> "GgufMember":
        return GgufMember(self, name)

    def __str__(self) -> str:
        return str(self.path)

    @functools.cached_property
    def files(self) -> dict[str, str]:
        return _core.gguf_tokenizer_files(self.path) | {"config.json": _core.gguf_config(self.path)}


@dataclass(frozen=True)
class GgufMember:
    """As much of a `Path` as the readers of text files use."""

    folder: GgufFolder
    name: str

    def __str__(self) -> str:
        return str(self.folder)

    def exists(self) -> bool:
        return self.name in self.folder.files

    def with_name(self, name: str) -> "GgufMember":
        return self.folder / name

    def read_text(self, encoding: str) -> str:
        return self.folder.files[self.name]
