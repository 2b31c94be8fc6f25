"""Keeps the text of a special token, where a user typed it, from becoming that token.

A mark goes after the first character of each such text. It passes through the template, and the
prompt is then cut at the marks and encoded in parts.
"""

import itertools
import os.path
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from abyssal._text.tags import END_THINK, THINK
from abyssal._text.tokenizer import Tokenizer

# DeepSeek's and Kimi's role and tool tags are added tokens that are not flagged as special.
_TAG = re.compile(r"<\S+[>:｜]|｜\S+｜")
_LONGEST_PREFIX = 64
# A reply that comes back whole may lack the opening tag. In prose, the closing one is set apart.
_THOUGHT = re.compile(
    rf"(?:(\s*{THINK})|(?=.*?(?<![ `'\"]){END_THINK}))(.*?)((?(1)|(?<![ `'\"])){END_THINK}|\Z)",
    re.S,
)


class Escaper:
    def __init__(self, tokenizer: Tokenizer) -> None:
        # Digits survive any filter of a template, and nobody can type what they never see.
        self._mark = str(10**30 + secrets.randbelow(10**30))
        reserved = {
            token.content[:_LONGEST_PREFIX]
            for token in tokenizer.added.values()
            if len(token.content) > 1 and (token.special or _TAG.fullmatch(token.content))
        }
        self._reserved = _first_characters(reserved)

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, with its strings and keys escaped."""
        if isinstance(value, str):
            return self._reserved.sub(rf"\g<0>{self._mark}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def escape_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """An assistant's content keeps the tags by which templates find its reasoning."""
        escaped: dict[str, Any] = self.escape(message)
        content = message.get("content")
        if message["role"] != "assistant" or message.get("reasoning_content") is not None:
            return escaped
        if isinstance(content, str) and (found := _THOUGHT.match(content)):
            thought, answer = self.escape([found[2], content[found.end() :]])
            escaped["content"] = (found[1] or "") + thought + found[3] + answer
        return escaped

    def split(self, prompt: str) -> list[str]:
        return prompt.split(self._mark)


def _first_characters(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each of `words`, so that overlapping ones are all found."""
    branches = [
        f"{re.escape(first)}(?={_trie([word[1:] for word in group])})"
        for first, group in itertools.groupby(sorted(words), lambda word: word[0])
    ]
    return re.compile("|".join(branches) or "(?!)")


def _trie(words: list[str]) -> str:
    """Matches what starts with one of the sorted `words`. DeepSeek reserves 800, nearly alike."""
    shared = os.path.commonprefix(words)  # noqa: RUF071
    if shared == words[0]:
        return re.escape(shared)
    endings = [word.removeprefix(shared) for word in words]
    branches = (_trie(list(group)) for _, group in itertools.groupby(endings, lambda word: word[0]))
    return f"{re.escape(shared)}(?:{'|'.join(branches)})"
