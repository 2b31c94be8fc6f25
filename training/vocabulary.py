"""The demonstration model's tokenizer: the words of its tasks, and single bytes for all else.

There are no merges, so an unknown name is always spelled out, and can be copied letter by letter.
"""

from collections import Counter

import tokenizers
from tokenizers import AddedToken, Regex, pre_tokenizers

from abyssal._text import tags, v32_format
from tasks import Conversation, Tasks
from wording import CITIES

_SPECIAL = (tags.BOS, tags.EOS, tags.USER, tags.ASSISTANT)
# Boilerplate that would otherwise be most of every prompt with tools.
_PHRASES = (
    tags.THINK,
    tags.END_THINK,
    tags.MARKUP,
    v32_format.TOOLS_PASSAGE,
    '{"name": "',
    '", "description": "',
    '", "parameters": {"type": "object", "properties": {"',
    '": {"type": "string',
    ', "required": ["',
)
# "red code is " is one token, so recall starts as copying what followed that token before. With the
# name three tokens from its code, the model is slow to get past guessing.
_PIECE = r"[a-z]+ code is |[A-Za-z_]+ ?|[0-9]|[^A-Za-z0-9_]+"
_SAMPLES = 6000
_LEAST_COUNT = 12


def render(conversation: Conversation) -> str:
    return v32_format.render(conversation.messages, conversation.tools, conversation.thinking)


def build_tokenizer() -> tokenizers.Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    speller = _tokenizer(alphabet)
    added = {*_SPECIAL, *_PHRASES}
    tasks = Tasks(seed=0)
    counts: Counter[str] = Counter()
    for _ in range(_SAMPLES):
        encoding = speller.encode(render(tasks.mixed(filler=4)))
        pieces: dict[int | None, str] = {}
        for word, token in zip(encoding.word_ids, encoding.tokens, strict=True):
            pieces[word] = pieces.get(word, "") + token
        counts.update(pieces.values())
    names = {word for city in CITIES for word in city.split()}
    words = [
        piece
        for piece, count in counts.items()
        if count >= _LEAST_COUNT and len(piece) > 1 and piece not in added
        if piece.rstrip("Ġ") not in names
    ]
    return _tokenizer(alphabet + sorted(words))


def _tokenizer(pieces: list[str]) -> tokenizers.Tokenizer:
    vocabulary = {piece: index for index, piece in enumerate([*_SPECIAL, *pieces])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECE), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL))
    tokenizer.add_tokens([AddedToken(phrase, normalized=False) for phrase in _PHRASES])
    return tokenizer
