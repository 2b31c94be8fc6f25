"""A benchmark's model as a GGUF file of random weights, which llama.cpp and its forks read.

Blocks are drawn directly, which takes seconds and needs no 16-bit copy on disk.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import TokenType

import mla
import v4_flash
from block_types import TYPES
from weights import Weight
from workload import SHAPE


class Family(NamedTuple):
    architecture: str
    vocab: int
    experts_chosen: float  # The share of them that a token reads.
    mixes: list[str]
    describe: Callable[[gguf.GGUFWriter, int, str], None]
    weights: Callable[[int, str], list[Weight]]


def family_of(shape: mla.Shape) -> Family:
    chosen = shape.experts_per_token / shape.experts
    return Family(
        "deepseek2", shape.vocab, chosen, ["q4_k_m", *TYPES], shape.describe, shape.weights
    )


FAMILIES = {name: family_of(shape) for name, shape in mla.SHAPES.items()} | {
    "deepseek-v4-flash": Family(
        "deepseek4",
        v4_flash.VOCAB,
        v4_flash.EXPERTS_PER_TOKEN / v4_flash.EXPERTS,
        [*TYPES],
        v4_flash.describe,
        v4_flash.weights,
    ),
}


class Size(NamedTuple):
    layers: int
    bytes_per_token: int  # Read by a decode step: all but the embeddings and the unchosen experts.


def path_of(folder: Path, layers: int, mix: str, shape: str) -> Path:
    return folder / f"{shape}-{layers}-layers-{mix}.gguf"


def written(folder: Path, layers: int, mix: str = "q4_0", shape: str = SHAPE) -> Path:
    """The file in `folder`, which is written if it is not there yet."""
    path = path_of(folder, layers, mix, shape)
    if not path.exists():
        print(f"writing {path}", file=sys.stderr)
        write(path, FAMILIES[shape], layers, mix)
    return path


def write(path: Path, family: Family, layers: int, mix: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, family.architecture)
    _add_vocabulary(writer, family.vocab)
    writer.add_block_count(layers)
    family.describe(writer, layers, mix)
    weights = family.weights(layers, mix)
    for each in weights:
        writer.add_tensor_info(each.name, each.dims, np.dtype(np.float32), each.bytes, each.number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for each in weights:
        writer.write_tensor_data(each.draw(random))
    writer.close()
    partial.rename(path)


def size_of(shape: str, layers: int, mix: str) -> Size:
    return _size(shape, ((each.name, each.bytes) for each in FAMILIES[shape].weights(layers, mix)))


def measure(shape: str, path: Path) -> Size:
    return _size(shape, ((each.name, each.n_bytes) for each in gguf.GGUFReader(path).tensors))


def _size(shape: str, tensors: Iterator[tuple[str, int]]) -> Size:
    layers = bytes_per_token = 0
    for name, size in tensors:
        layers += name.endswith(".attn_norm.weight")
        if "_exps." in name:
            bytes_per_token += round(size * FAMILIES[shape].experts_chosen)
        elif not name.endswith(("token_embd.weight", "tid2eid.weight")):
            bytes_per_token += size
    return Size(layers, bytes_per_token)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    # A server spells its tokens, so it needs words for them.
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [f"▁w{token}" for token in range(len(fixed), size)]
    kinds = [TokenType.UNKNOWN] + [TokenType.CONTROL] * 2 + [TokenType.BYTE] * 256
    writer.add_tokenizer_model("llama")
    writer.add_token_list(fixed + words)
    writer.add_token_types(kinds + [TokenType.NORMAL] * len(words))
    writer.add_vocab_size(size)
