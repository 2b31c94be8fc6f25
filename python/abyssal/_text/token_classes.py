"""Engram hashes tokens by class, so that spellings such as " The", "the" and "thé" share rows."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import normalizers

from abyssal._text import byte_level
from abyssal._text.tokenizer import Tokenizer, load_tokenizer, no_tokenizer

_BLANKS = re.compile(r"[ \t\r\n]+")
_BROKEN = "\ufffd"
# DeepSeek's code hides a lone space from trimming as this character, which ends up as a space.
_HIDDEN_SPACE = "\ue000"
# Training used this library's Unicode tables. Python's differ, and change with its version.
_FOLD = normalizers.Sequence(
    [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
)
_TRIM = normalizers.Strip()


def token_classes(tokenizer: Tokenizer) -> NDArray[np.int32]:
    """By token id, for a byte-level vocabulary. Classes are numbered as they first appear."""
    numbers: dict[str, int] = {}
    keys = (
        _key(spelled, token in tokenizer.added)
        for token, spelled in enumerate(tokenizer.token_bytes)
    )
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)


def of_folder(folder: Path) -> list[int]:
    """The engine asks for these when it reads a model's safetensors."""
    if (tokenizer := load_tokenizer(folder)) is None:
        raise no_tokenizer(folder)
    return list(map(int, token_classes(tokenizer)))


def _key(spelled: bytes, is_added: bool) -> str:
    text = spelled.decode(errors="replace")
    if _BROKEN in text:
        return text if is_added else byte_level.piece_of(spelled)
    folded = text.lower() if text.isascii() else _FOLD.normalize_str(text)
    spaced = _BLANKS.sub(" ", folded)
    if spaced == " ":
        return spaced
    trimmed = spaced.strip(" ") if spaced.isprintable() else _TRIM.normalize_str(spaced)
    return trimmed.replace(_HIDDEN_SPACE, " ") or text
