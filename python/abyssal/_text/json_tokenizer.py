from collections.abc import Sequence
from pathlib import Path

import tokenizers

from abyssal._errors import Error
from abyssal._files import read_model_text
from abyssal._text.config import TokenizerConfig


class JsonTokenizer:
    """Follows tokenizer.json. The class named in the config is ignored: DeepSeek's is wrong."""

    def __init__(self, path: Path, config: TokenizerConfig) -> None:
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

        bos = self._id(config.named.get("bos_token"))
        adds_bos = self._encode("", framed=True)[:1] == [bos]
        self.bos = bos if adds_bos or config.declares_bos else None
        self.eos = self._id(config.named.get("eos_token"))

    def encode(self, text: str) -> list[int]:
        return self._encode(text, framed=False)

    def encode_prompt(self, text: str) -> list[int]:
        tokens = self._encode(text, framed=True)
        return tokens[1:] if tokens[:2] == [self.bos, self.bos] else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._rules.decode(list(tokens), skip_special_tokens=True)
        return text

    def _encode(self, text: str, framed: bool) -> list[int]:
        try:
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
