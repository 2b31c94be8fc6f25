"""What a V4.1 checkpoint holds beside its language model: a tokenizer, and the parts for images."""

from collections import Counter

import numpy as np

import seeded
from tensors import encode

_OUTER_KEYS = (
    "architectures",
    "model_type",
    "dtype",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "quantization_config",
)
_VISION = {
    "model_type": "deepseek_v41_vision",
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "patch_size": 14,
    "downsample_ratio": 3,
}
# The third differs from the second only in case, so its class is not its id.
_SPECIAL = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜END▁OF▁SENTENCE｜>")
_SPECIAL_CLASSES = (0, 1, 1)


def nested(config):
    """The published layout of a flat config."""
    text = {key: value for key, value in config.items() if key not in _OUTER_KEYS}
    return {key: config[key] for key in _OUTER_KEYS if key in config} | {
        "image_token_id": config["vocab_size"] - 1,
        "text_config": {"model_type": "deepseek_v41_text"} | text,
        "vision_config": _VISION,
    }


def image_tensors(config, text_tensors):
    """Some of those that text does not need."""
    hidden, width = config["hidden_size"], _VISION["hidden_size"]
    shapes = {
        "vision.patch_embed.proj.weight": (width, 3 * _VISION["patch_size"] ** 2),
        "vision.patch_embed.proj.bias": (width,),
        "vision.blocks.0.attn.wqkv.weight": (3 * width, width),
        "vision.norm.weight": (width,),
        "aligner.w1.weight": (hidden, width * _VISION["downsample_ratio"] ** 2),
        "aligner.w2.weight": (hidden, hidden),
        **{f"image_{place}": (hidden,) for place in ("start", "end", "newline")},
    }
    tensors = {name: encode(seeded.normal(name, shape), "BF16") for name, shape in shapes.items()}
    for name, bias in text_tensors.items():
        if name.endswith("gate.bias"):
            tensors[f"{name}_vl"] = encode(seeded.normal(name, bias.data.shape), "F32")
    return tensors


def token_classes(variant):
    """Engram's class of each token of a variant or a checkpoint, numbered by first appearance."""
    tokens = variant.config["vocab_size"] - len(_SPECIAL)
    first = max(_SPECIAL_CLASSES) + 1
    words = variant.config["engram_compressed_vocab_size"] - first
    drawn = np.concatenate([np.arange(words), seeded.integers("repeats", (tokens - words,), words)])
    numbers = {}
    shuffled = drawn[np.argsort(seeded.bits("order of words", (tokens,)))]
    classes = [numbers.setdefault(word, first + len(numbers)) for word in shuffled]
    return np.array([*_SPECIAL_CLASSES, *classes], np.int32)


def tokenizer(variant):
    """A tokenizer.json with those classes. It decodes, but has too few pieces to encode text."""
    pieces, seen = list(_SPECIAL), Counter()
    for number in token_classes(variant)[len(_SPECIAL) :]:
        spaces, capital = divmod(seen[number], 2)
        pieces.append("Ġ" * spaces + "wW"[capital] + str(number))
        seen[number] += 1
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": piece, "special": True, **flags}
            for token, piece in enumerate(_SPECIAL)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {piece: token for token, piece in enumerate(pieces)},
            "merges": [],
        },
    }
