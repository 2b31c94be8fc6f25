"""The tiktoken.model of Kimi and Moonlight. Its other rules are published only as code."""

import base64
import functools
import re
from collections.abc import Iterator, Sequence

import tiktoken

from abyssal._errors import Error
from abyssal._models.files import File, read_model_text
from abyssal._text.config import CONFIG_FILE, AddedToken, TokenizerConfig

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_RESERVED_IDS = 256

# Longer input can overflow the matcher's stack. The published tokenizer cuts at these lengths too,
# and a cut can change the ids beside it.
_LONGEST_TEXT = 400_000
_LONGEST_RUN = 25_000
_RUN = re.compile(r"\s+|\S+")


class KimiTokenizer:
    def __init__(self, path: File, config: TokenizerConfig) -> None:
        ranks = _read_ranks(path)
        reserved = range(len(ranks), len(ranks) + _RESERVED_IDS)
        names = {token_id: f"<|reserved_token_{token_id}|>" for token_id in reserved}
        for token_id, token in config.added.items():
            if token_id < len(ranks):
                raise Error(f"{path.with_name(CONFIG_FILE)}: id {token_id} is taken in {path.name}")
            names[token_id] = token.content
        added = {name: token_id for token_id, name in names.items()}
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str="|".join(_PIECES), mergeable_ranks=ranks, special_tokens=added
        )

        special = {token.content for token in config.special}
        special |= {token.content for token in config.added.values() if token.special}
        self._ordinary_count = len(ranks)
        self._shown_added = {token_id for name, token_id in added.items() if name not in special}
        self.added = {
            token_id: AddedToken(name, {"special": name in special})
            for name, token_id in added.items()
        }
        self.bos = added.get(config.named.get("bos_token", "")) if config.declares_bos else None

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        ordinary = self._encoding.decode_tokens_bytes(range(self._ordinary_count))
        reserved = range(self._ordinary_count, self._ordinary_count + _RESERVED_IDS)
        return ordinary + [self.added.get(id_, AddedToken("")).content.encode() for id_ in reserved]

    def encode(self, text: str) -> list[int]:
        parts = (self._encoding.encode(part, allowed_special="all") for part in _cut(text))
        return [token for part in parts for token in part]

    def encode_prompt(self, text: str) -> list[int]:
        tokens = self.encode(text)
        return tokens if self.bos is None or tokens[:1] == [self.bos] else [self.bos, *tokens]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._encoding.decode([*filter(self._is_shown, tokens)])

    def shown_bytes(self, token: int, is_first: bool) -> bytes | None:
        return self._encoding.decode_single_token_bytes(token) if self._is_shown(token) else None

    def _is_shown(self, token: int) -> bool:
        return token < self._ordinary_count or token in self._shown_added


def _read_ranks(path: File) -> dict[bytes, int]:
    # tiktoken's own reader keeps a copy by path, and would miss a change to the file.
    lines = (line.split() for line in read_model_text(path).splitlines() if line)
    try:
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise Error(f"{path}: each line must be a base64 token and its rank: {error}") from error
    # tiktoken panics on either of these.
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise Error(f"{path}: the ranks must count from 0, without gaps or repeats")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise Error(f"{path}: every single byte must have a rank")
    return ranks


def _cut(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _LONGEST_TEXT):
        window = text[offset : offset + _LONGEST_TEXT]
        start = 0
        for run in _RUN.finditer(window):
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield window[start:cut]
                start = cut
        yield window[start:]
