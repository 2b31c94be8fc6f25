"""Tiny tokenizers of both kinds, and a tiny model that has one."""

import base64
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

import checkpoints

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
SYSTEM = "<｜System｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
BOS_ID, EOS_ID = 0, 1
VOCAB_SIZE = 288  # More than the tokenizer has, as in published models.

TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content }}"
    "{% elif message.role == 'user' %}" + USER + "{{ message.content }}"
    "{% else %}" + ASSISTANT + "{{ message.content }}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}" + ASSISTANT + "{% if thinking %}<think>{% endif %}{% endif %}"
)

SAMPLES = [
    "",
    "the thin thing",
    "  two  spaces \n\n\ttab\r\n",
    "It's 1234567 o'clock, ISN'T it?",
    "深度求索のモデル, привет, café, cafe\u0301",
    "👩‍🚀 \x00 \ufffd",
    "def f(x):\n    return x**2  # square",
]

MERGES = [("t", "h"), ("th", "e"), ("Ġ", "th"), ("i", "n"), ("Ġth", "in"), ("Ġ", "Ġ"), ("1", "2")]


def write_tokenizer(folder, adds_bos=True, **config):
    """A byte-level tokenizer.json, with a config that names the wrong class as DeepSeek's does."""
    pieces = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in (USER, ASSISTANT)])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, BOS_ID)]
        )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "LlamaTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": BOS},
        "eos_token": EOS,
        "unk_token": None,
        "chat_template": TEMPLATE,
    }
    write_config(folder, defaults | config)
    return tokenizer


def write_ranks(folder, words=(), count=None):
    """A tiktoken.model of every byte and of `words`, padded to `count`. Returns the tokens."""
    tokens = [bytes([byte]) for byte in range(256)]
    tokens = list(dict.fromkeys(tokens + [word.encode() for word in words]))
    tokens += [b"\xff%d" % filler for filler in range(len(tokens), count or 0)]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    return tokens


def write_config(folder, config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_model(folder, **tokenizer_config):
    model = checkpoints.build("deepseek-v3", vocab_size=VOCAB_SIZE, max_position_embeddings=1024)
    model.write(folder)
    write_tokenizer(folder, **tokenizer_config)
    return folder


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}
