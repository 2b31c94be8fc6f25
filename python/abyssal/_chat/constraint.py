"""Which tokens a reply may go on with: those of its grammar, within its budget for reasoning."""

from __future__ import annotations

import codecs
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from abyssal._text.tags import END_THINK, THINK
from abyssal._text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from abyssal._chat.guide import Guide

_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


@dataclass(frozen=True)
class ReasoningBudget:
    tokens: int
    is_open: bool
    """The prompt has the opening tag."""
    tokenizer: Tokenizer


class Constraint:
    """For one sequence. It takes the latest token, and gives a bit for each that may follow."""

    def __init__(
        self, vocab_size: int, guide: Guide | None, budget: ReasoningBudget | None
    ) -> None:
        self._size = (vocab_size + 31) // 32 * 4
        self._guide = guide
        self._masks: Callable[[int | None], bytes] | None = guide.follower() if guide else None
        self._closer = _Closer(budget) if budget else None
        self._prepared: bytes | Exception | None = None

    @property
    def is_slow(self) -> bool:
        """Its masks would hold up the other sequences of a batch."""
        return self._guide is not None and self._guide.is_slow

    def prepare(self, latest: int) -> None:
        """Does the next call's work now, on any thread."""
        try:
            self._prepared = self._mask_after(latest)
        except Exception as error:
            self._prepared = error

    def __call__(self, latest: int | None) -> bytes:
        prepared, self._prepared = self._prepared, None
        if isinstance(prepared, Exception):
            raise prepared
        return prepared or self._mask_after(latest)

    def _mask_after(self, latest: int | None) -> bytes:
        mask = self._masks(latest)[: self._size] if self._masks else b"\xff" * self._size
        forced = self._closer.forced_after(latest) if self._closer else None
        if forced is None or not mask[forced // 8] >> forced % 8 & 1:
            return mask
        return (1 << forced).to_bytes(self._size, "little")


class _Closer:
    """Ends reasoning that has used its budget."""

    def __init__(self, budget: ReasoningBudget) -> None:
        self._spellings = budget.tokenizer.token_bytes
        self._tag = budget.tokenizer.encode(END_THINK)
        self._left = budget.tokens - len(self._tag)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_open, self._is_over = budget.is_open, False
        self._tail = ""
        self._written = 0  # Tokens of the tag.

    def forced_after(self, latest: int | None) -> int | None:
        if latest is not None and not self._is_over:
            self._read(latest)
        if self._is_over or not self._is_open or self._left > 0:
            return None
        is_inside_character = bool(self._decoder.getstate()[0])
        if is_inside_character and self._left > -_LONGEST_CHARACTER + 1:
            return None
        return self._tag[self._written]

    def _read(self, token: int) -> None:
        self._left -= 1
        self._written = self._written + 1 if token == self._tag[self._written] else 0
        spelled = self._spellings[token] if token < len(self._spellings) else b""
        text = self._tail + self._decoder.decode(spelled)
        if not self._is_open:
            text = text.lstrip("\n")
            self._is_open = text.startswith(THINK)
        may_open = self._is_open or THINK.startswith(text)
        self._is_over = END_THINK in text or not may_open or self._written == len(self._tag)
        self._tail = text[-len(END_THINK) :]
