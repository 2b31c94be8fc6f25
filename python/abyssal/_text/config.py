"""What tokenizer_config.json says about special tokens."""

from dataclasses import dataclass, field
from typing import Any

from abyssal._arguments import INT32_MAX, text
from abyssal._errors import Error
from abyssal._models.files import File, Folder, read_json_object

CONFIG_FILE = "tokenizer_config.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclass(frozen=True)
class AddedToken:
    content: str
    flags: dict[str, bool] = field(default_factory=dict)

    @property
    def special(self) -> bool:
        return self.flags.get("special", False)


@dataclass(frozen=True)
class TokenizerConfig:
    named: dict[str, str]
    """By role, such as "bos_token"."""
    special: list[AddedToken]
    """The named tokens, and those listed as additional."""
    added: dict[int, AddedToken]
    declares_bos: bool


def read_tokenizer_config(folder: Folder) -> TokenizerConfig:
    path = folder / CONFIG_FILE
    config = read_json_object(path)
    if "added_tokens_decoder" not in config:  # The older layout.
        config |= read_json_object(folder / "special_tokens_map.json")

    keys = [f"{role}_token" for role in _ROLES]
    named = {key: _token(path, key, config[key]) for key in keys if config.get(key)}
    special = list(named.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        entries = config.get(key) or []
        if not isinstance(entries, list | dict):
            raise Error(f"{path}: {key} must be a list of tokens")
        listed = entries.values() if isinstance(entries, dict) else entries
        special += [_token(path, key, entry) for entry in listed]

    return TokenizerConfig(
        named={key: token.content for key, token in named.items()},
        special=special,
        added=_added_tokens(path, config.get("added_tokens_decoder") or {}),
        declares_bos=config.get("add_bos_token") is True,
    )


def _added_tokens(path: File, entries: object) -> dict[int, AddedToken]:
    def is_id(key: str) -> bool:
        return key.isdecimal() and len(key) <= len(str(INT32_MAX)) and int(key) <= INT32_MAX

    if not isinstance(entries, dict) or not all(map(is_id, entries)):
        raise Error(f"{path}: added_tokens_decoder must map token ids to tokens")
    return {
        int(key): _token(path, f"added_tokens_decoder.{key}", entries[key])
        for key in sorted(entries, key=int)
    }


def _token(path: File, key: str, entry: object) -> AddedToken:
    fields: dict[str, Any] = entry if isinstance(entry, dict) else {"content": entry}
    content = text(f"{path}: {key}", fields.get("content"))
    if not content:
        raise Error(f"{path}: {key} has an empty token")
    return AddedToken(content, {flag: bool(fields[flag]) for flag in _FLAGS if flag in fields})
