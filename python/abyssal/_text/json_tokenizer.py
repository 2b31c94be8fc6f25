import functools
import json
import re
from collections.abc import Sequence

import tokenizers

from abyssal._errors import Error
from abyssal._models.files import File, read_model_text
from abyssal._text import byte_level
from abyssal._text.config import AddedToken, TokenizerConfig

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_LONG_TEXT = 10_000


class JsonTokenizer:
    """Follows tokenizer.json. The class named in the config is ignored: DeepSeek's is wrong."""

    def __init__(self, path: File, config: TokenizerConfig) -> None:
        self._path = path
        source = read_model_text(path)
        try:
            self._rules = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library has no exception class of its own.
            raise Error(f"{path} is not a tokenizer: {error}") from error
        # Left over from training in some checkpoints, these would silently change a prompt.
        self._rules.no_truncation()
        self._rules.no_padding()
        self._add_tokens(config)
        self.added = {
            token_id: AddedToken(token.content, {"special": token.special})
            for token_id, token in self._rules.get_added_tokens_decoder().items()
        }

        bos = self._id(config.named.get("bos_token"))
        adds_bos = self._encode("", framed=True)[:1] == [bos]
        self.bos = bos if adds_bos or config.declares_bos else None
        self._decoders = _decoder_types(self._rules)

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        spell = byte_level.bytes_of if "ByteLevel" in self._decoders else _sentencepiece_bytes
        pieces = self._rules.get_vocab(with_added_tokens=False).items()
        spelled = {token_id: spell(piece) for piece, token_id in pieces}
        spelled |= {token_id: token.content.encode() for token_id, token in self.added.items()}
        return [spelled.get(token_id, b"") for token_id in range(self._rules.get_vocab_size())]

    def encode(self, text: str) -> list[int]:
        return self._encode(text, framed=False)

    def encode_prompt(self, text: str) -> list[int]:
        tokens = self._encode(text, framed=True)
        if self.bos is not None and tokens[:1] != [self.bos]:  # Only the config asks for it.
            return [self.bos, *tokens]
        return tokens[1:] if tokens[:2] == [self.bos, self.bos] else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._rules.decode(list(tokens), skip_special_tokens=True)
        return text

    def shown_bytes(self, token: int, is_first: bool) -> bytes | None:
        piece = self._rules.id_to_token(token)
        if piece is None or (token in self.added and self.added[token].special):
            return None
        if "ByteLevel" in self._decoders:
            return byte_level.bytes_of(piece)
        if "ByteFallback" in self._decoders and not (spelled := _fallback_byte(piece)).isascii():
            return spelled
        # Such decoders drop the space that would start a text, so a second copy shows it.
        alone = self.decode([token])
        return (alone if is_first else self.decode([token, token])[len(alone) :]).encode()

    def _encode(self, text: str, framed: bool) -> list[int]:
        try:
            if len(text) > _LONG_TEXT:  # Only this call releases the GIL, but it starts threads.
                return list(self._rules.encode_batch_fast([text], add_special_tokens=framed)[0].ids)
            return list(self._rules.encode(text, add_special_tokens=framed).ids)
        except Exception as error:
            raise Error(f"{self._path} cannot encode the text: {error}") from error

    def _id(self, token: str | None) -> int | None:
        return None if token is None else self._rules.token_to_id(token)

    def _add_tokens(self, config: TokenizerConfig) -> None:
        """The config may hold tokens that tokenizer.json lacks, and transformers adds them."""
        self._rules.add_tokens(
            [tokenizers.AddedToken(token.content, **token.flags) for token in config.added.values()]
        )
        known = {token.content for token in self._rules.get_added_tokens_decoder().values()}
        self._rules.add_tokens(
            [
                tokenizers.AddedToken(token.content, **token.flags | {"special": True})
                for token in config.special
                if token.content not in known
            ]
        )


def _decoder_types(rules: tokenizers.Tokenizer) -> set[str]:
    """As tokenizer.json states them: one, or those of a sequence."""
    if rules.decoder is None:
        return set()
    stated = json.loads(rules.decoder.__getstate__())
    return {step["type"] for step in stated.get("decoders", [stated])}


def _fallback_byte(piece: str) -> bytes:
    """Empty for an ordinary piece."""
    byte = _FALLBACK_BYTE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else b""


def _sentencepiece_bytes(piece: str) -> bytes:
    return _fallback_byte(piece) or piece.replace("▁", " ").encode()
