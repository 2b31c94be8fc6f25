"""The benchmark's model as a GGUF file of random weights, which llama.cpp and its forks read.

A mix is Q4_K_M as llama-quantize gives it, or one type with a Q6_K head. Blocks are drawn directly,
which takes seconds and needs no 16-bit copy on disk.
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

import workload as shape
from block_types import TYPES, draw_rows

MIXES = ["q4_k_m", *TYPES]


class Weight(NamedTuple):
    name: str
    dims: tuple[int, ...]
    type: str = ""  # Empty: the mix decides.
    gain: float = 1.0  # The size of its outputs over that of its inputs.

    @property
    def bytes(self) -> int:
        columns = self.dims[-1]
        row = 4 * columns if self.type == "f32" else TYPES[self.type].row_bytes(columns)
        return math.prod(self.dims[:-1]) * row


class Size(NamedTuple):
    layers: int
    bytes_per_token: int  # Read by a decode step: all but the embeddings and the unchosen experts.


def written(folder: Path, layers: int, mix: str = "q4_0") -> Path:
    """The file in `folder`, which is written if it is not there yet."""
    path = folder / f"{shape.SHAPE}-{layers}-layers-{mix}.gguf"
    if not path.exists():
        print(f"writing {path}", file=sys.stderr)
        write(path, layers, mix)
    return path


def write(path: Path, layers: int, mix: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "deepseek2")
    _describe(writer, layers, mix)
    weights = _weights(layers, mix)
    for weight in weights:
        # The package doesn't know ik_llama.cpp's types, and only writes their numbers.
        number: Any = 0 if weight.type == "f32" else TYPES[weight.type].number
        writer.add_tensor_info(weight.name, weight.dims, np.dtype(np.float32), weight.bytes, number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for weight in weights:
        writer.write_tensor_data(_draw(random, weight))
    writer.close()
    partial.rename(path)


def size_of(layers: int, mix: str) -> Size:
    return _size((weight.name, weight.bytes) for weight in _weights(layers, mix))


def measure(path: Path) -> Size:
    return _size((tensor.name, tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def _size(tensors: Iterator[tuple[str, int]]) -> Size:
    layers = bytes_per_token = 0
    for name, size in tensors:
        layers += name.endswith(".attn_norm.weight")
        if "_exps." in name:
            bytes_per_token += size * shape.EXPERTS_PER_TOKEN // shape.EXPERTS
        elif name != "token_embd.weight":
            bytes_per_token += size
    return Size(layers, bytes_per_token)


def _widened(width: int, mix: str) -> int:
    """To whole blocks, so that the type serves the down projections too."""
    columns = TYPES[mix].columns if mix in TYPES else 1
    return math.ceil(width / columns) * columns


def _describe(writer: gguf.GGUFWriter, layers: int, mix: str) -> None:
    # A server spells its tokens, so it needs words for them.
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [f"▁w{token}" for token in range(len(fixed), shape.VOCAB)]
    kinds = [TokenType.UNKNOWN] + [TokenType.CONTROL] * 2 + [TokenType.BYTE] * 256
    writer.add_tokenizer_model("llama")
    writer.add_token_list(fixed + words)
    writer.add_token_types(kinds + [TokenType.NORMAL] * len(words))
    writer.add_vocab_size(shape.VOCAB)
    writer.add_context_length(163840)
    writer.add_block_count(layers)
    writer.add_embedding_length(shape.HIDDEN)
    writer.add_layer_norm_rms_eps(1e-6)

    # These files describe the absorbed form: one key and value head, as wide as the cache.
    writer.add_head_count(shape.HEADS)
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(0)
    writer.add_kv_lora_rank(shape.LATENT)
    writer.add_key_length(shape.LATENT + shape.ROPE)
    writer.add_value_length(shape.LATENT)
    writer.add_key_length_mla(shape.NOPE + shape.ROPE)
    writer.add_value_length_mla(shape.VALUE)

    writer.add_rope_dimension_count(shape.ROPE)
    writer.add_rope_freq_base(10000)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(40)
    writer.add_rope_scaling_orig_ctx_len(4096)
    writer.add_rope_scaling_yarn_log_mul(0.1 * 0.707)

    writer.add_leading_dense_block_count(1)
    writer.add_feed_forward_length(_widened(shape.DENSE_WIDTH, mix))
    writer.add_expert_feed_forward_length(_widened(shape.EXPERT_WIDTH, mix))
    writer.add_expert_count(shape.EXPERTS)
    writer.add_expert_used_count(shape.EXPERTS_PER_TOKEN)
    writer.add_expert_shared_count(shape.SHARED_EXPERTS)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)
    writer.add_expert_weights_scale(1.0)
    writer.add_expert_weights_norm(False)


def _weights(layers: int, mix: str) -> list[Weight]:
    table = (shape.VOCAB, shape.HIDDEN)
    weights = [Weight("token_embd.weight", table, gain=math.sqrt(shape.HIDDEN))]
    for layer in range(layers):
        for weight in _layer(layer == 0, mix):
            weights.append(weight._replace(name=f"blk.{layer}.{weight.name}.weight"))
    weights.append(Weight("output_norm.weight", (shape.HIDDEN,), "f32"))
    weights.append(Weight("output.weight", table, "q6_k"))
    return [each._replace(type=each.type or _type_of(each, layers, mix)) for each in weights]


def _layer(dense: bool, mix: str) -> Iterator[Weight]:
    hidden, heads = shape.HIDDEN, shape.HEADS
    # Layers add little to the embedding, so each token keeps its own choice of experts. Otherwise
    # deep layers send every token to the same few, which then sit in the processor's cache.
    faint = 0.1

    def mlp(suffix: str, width: int, *stack: int) -> Iterator[Weight]:
        yield Weight(f"ffn_gate{suffix}", (*stack, width, hidden))
        yield Weight(f"ffn_up{suffix}", (*stack, width, hidden))
        yield Weight(f"ffn_down{suffix}", (*stack, hidden, width), gain=faint)

    yield Weight("attn_norm", (hidden,), "f32")
    yield Weight("attn_q", (heads * (shape.NOPE + shape.ROPE), hidden))
    yield Weight("attn_kv_a_mqa", (shape.LATENT + shape.ROPE, hidden))
    yield Weight("attn_kv_a_norm", (shape.LATENT,), "f32")
    yield Weight("attn_k_b", (heads, shape.LATENT, shape.NOPE))
    yield Weight("attn_v_b", (heads, shape.VALUE, shape.LATENT))
    yield Weight("attn_output", (hidden, heads * shape.VALUE), gain=faint)
    yield Weight("ffn_norm", (hidden,), "f32")
    if dense:
        yield from mlp("", _widened(shape.DENSE_WIDTH, mix))
    else:
        yield Weight("ffn_gate_inp", (shape.EXPERTS, hidden), "f32")
        width = _widened(shape.EXPERT_WIDTH, mix)
        yield from mlp("_exps", width, shape.EXPERTS)
        yield from mlp("_shexp", shape.SHARED_EXPERTS * width)


def _type_of(weight: Weight, layers: int, mix: str) -> str:
    if mix in TYPES:
        return mix if weight.dims[-1] % TYPES[mix].columns == 0 else "iq4_nl"
    more_bits = False
    if ".ffn_down" in weight.name:
        layer, eighth = int(weight.name.split(".")[1]), layers // 8
        more_bits = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    if weight.dims[-1] % 256 != 0:
        return "q8_0" if more_bits else "q5_0"
    return "q6_k" if more_bits else "q4_k"


def _draw(random: np.random.Generator, weight: Weight) -> NDArray[Any]:
    if len(weight.dims) == 1:
        return np.ones(weight.dims, np.float32)
    *rows, columns = weight.dims
    deviation = weight.gain / math.sqrt(columns)
    if weight.type == "f32":
        return random.normal(0, deviation, weight.dims).astype(np.float32)
    return draw_rows(random, weight.type, math.prod(rows), columns, deviation)
