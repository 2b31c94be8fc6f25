"""What every kind of tokenizer offers, and the choice among them."""

from collections.abc import Sequence
from typing import Protocol

from abyssal._errors import Error
from abyssal._models.files import Folder
from abyssal._models.gguf import GgufFolder
from abyssal._text.config import AddedToken, read_tokenizer_config


class Tokenizer(Protocol):
    """The text of a special token, such as a role's tag, encodes as that token."""

    bos: int | None
    """The token that starts a document, if the model was trained with one."""
    added: dict[int, AddedToken]
    """By id: the tokens that are found in a text before the rest is split."""

    @property
    def token_bytes(self) -> list[bytes]:
        """By id: what each token spells, which need not be whole characters."""

    def encode(self, text: str) -> list[int]:
        """Adds no token."""

    def encode_prompt(self, text: str) -> list[int]:
        """Adds what the tokenizer's files put around a text, but never a second BOS."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Leaves out special tokens, and ids that only pad the model's vocabulary."""

    def shown_bytes(self, token: int, is_first: bool) -> bytes | None:
        """What a token adds to the text that `decode` gives, or None for one that it leaves out."""


def load_tokenizer(folder: Folder) -> Tokenizer | None:
    # Each kind imports a large library, so only the one that is needed is imported.
    if (path := folder / "tokenizer.json").exists():
        from abyssal._text.json_tokenizer import JsonTokenizer

        return JsonTokenizer(path, read_tokenizer_config(folder))
    if (path := folder / "tiktoken.model").exists():
        from abyssal._text.kimi_tokenizer import KimiTokenizer

        return KimiTokenizer(path, read_tokenizer_config(folder))
    return None


def no_tokenizer(folder: Folder) -> Error:
    if isinstance(folder, GgufFolder):
        return Error(f"{folder} has no vocabulary, so it takes only token ids")
    return Error(f"{folder} has no tokenizer.json or tiktoken.model, so it takes only token ids")
