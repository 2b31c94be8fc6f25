"""The benchmark's model as a GGUF file of random weights, which llama.cpp and its forks read.

The types are those that llama-quantize gives a Q4_0 or a Q4_K_M file. Blocks are drawn directly,
which takes seconds and needs no 16-bit copy on disk.
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from numpy.typing import NDArray

import workload as shape

# Where a block keeps its FP16 scale, and the root mean square of what random bits put beside it.
SCALE_OFFSET = {Type.Q6_K: 208}
LEVEL_RMS = {Type.Q4_0: 4.6, Type.Q5_0: 9.2, Type.Q8_0: 74, Type.Q4_K: 258, Type.Q6_K: 18.5 * 74}


class Weight(NamedTuple):
    name: str
    dims: tuple[int, ...]
    type: Type = Type.Q4_0
    gain: float = 1.0  # The size of its outputs over that of its inputs.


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
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mix.upper()}"])
    _describe(writer, layers)
    weights = list(_weights(layers))
    if mix == "q4_k_m":
        weights = [weight._replace(type=_k_type(weight, layers)) for weight in weights]
    for weight in weights:
        size = math.prod(gguf.quant_shape_to_byte_shape(weight.dims, weight.type))
        writer.add_tensor_info(weight.name, weight.dims, np.dtype(np.float32), size, weight.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for weight in weights:
        writer.write_tensor_data(_draw(random, weight))
    writer.close()
    partial.rename(path)


def measure(path: Path) -> Size:
    layers = bytes_per_token = 0
    for tensor in gguf.GGUFReader(path).tensors:
        layers += tensor.name.endswith(".attn_norm.weight")
        if "_exps." in tensor.name:
            bytes_per_token += tensor.n_bytes * shape.EXPERTS_PER_TOKEN // shape.EXPERTS
        elif tensor.name != "token_embd.weight":
            bytes_per_token += tensor.n_bytes
    return Size(layers, bytes_per_token)


def _describe(writer: gguf.GGUFWriter, layers: int) -> None:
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
    writer.add_feed_forward_length(shape.DENSE_WIDTH)
    writer.add_expert_feed_forward_length(shape.EXPERT_WIDTH)
    writer.add_expert_count(shape.EXPERTS)
    writer.add_expert_used_count(shape.EXPERTS_PER_TOKEN)
    writer.add_expert_shared_count(shape.SHARED_EXPERTS)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)
    writer.add_expert_weights_scale(1.0)
    writer.add_expert_weights_norm(False)


def _weights(layers: int) -> Iterator[Weight]:
    yield Weight("token_embd.weight", (shape.VOCAB, shape.HIDDEN), gain=math.sqrt(shape.HIDDEN))
    for layer in range(layers):
        for weight in _layer(dense=layer == 0):
            yield weight._replace(name=f"blk.{layer}.{weight.name}.weight")
    yield Weight("output_norm.weight", (shape.HIDDEN,), Type.F32)
    yield Weight("output.weight", (shape.VOCAB, shape.HIDDEN), Type.Q6_K)


def _layer(dense: bool) -> Iterator[Weight]:
    hidden, heads = shape.HIDDEN, shape.HEADS
    # Layers add little to the embedding, so each token keeps its own choice of experts. Otherwise
    # deep layers send every token to the same few, which then sit in the processor's cache.
    faint = 0.1

    def mlp(suffix: str, width: int, *stack: int) -> Iterator[Weight]:
        yield Weight(f"ffn_gate{suffix}", (*stack, width, hidden))
        yield Weight(f"ffn_up{suffix}", (*stack, width, hidden))
        yield Weight(f"ffn_down{suffix}", (*stack, hidden, width), gain=faint)

    yield Weight("attn_norm", (hidden,), Type.F32)
    yield Weight("attn_q", (heads * (shape.NOPE + shape.ROPE), hidden))
    yield Weight("attn_kv_a_mqa", (shape.LATENT + shape.ROPE, hidden))
    yield Weight("attn_kv_a_norm", (shape.LATENT,), Type.F32)
    yield Weight("attn_k_b", (heads, shape.LATENT, shape.NOPE))
    yield Weight("attn_v_b", (heads, shape.VALUE, shape.LATENT))
    yield Weight("attn_output", (hidden, heads * shape.VALUE), gain=faint)
    yield Weight("ffn_norm", (hidden,), Type.F32)
    if dense:
        yield from mlp("", shape.DENSE_WIDTH)
    else:
        yield Weight("ffn_gate_inp", (shape.EXPERTS, hidden), Type.F32)
        yield from mlp("_exps", shape.EXPERT_WIDTH, shape.EXPERTS)
        yield from mlp("_shexp", shape.SHARED_EXPERTS * shape.EXPERT_WIDTH)


def _k_type(weight: Weight, layers: int) -> Type:
    if weight.type != Type.Q4_0:
        return weight.type
    more_bits = False
    if ".ffn_down" in weight.name:
        layer, eighth = int(weight.name.split(".")[1]), layers // 8
        more_bits = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    if weight.dims[-1] % 256 != 0:
        return Type.Q8_0 if more_bits else Type.Q5_0
    return Type.Q6_K if more_bits else Type.Q4_K


def _draw(random: np.random.Generator, weight: Weight) -> NDArray[Any]:
    if len(weight.dims) == 1:
        return np.ones(weight.dims, np.float32)
    deviation = weight.gain / math.sqrt(weight.dims[-1])
    if weight.type == Type.F32:
        return random.normal(0, deviation, weight.dims).astype(np.float32)

    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[weight.type]
    count = math.prod(weight.dims) // block_weights
    blocks = random.integers(0, 2**16, (count, block_bytes // 2), np.uint16).view(np.float16)
    # Levels average -1/2, so scales of one sign would give all outputs a common part.
    scales = random.choice(np.array([-1, 1]) * deviation / LEVEL_RMS[weight.type], count)
    blocks[:, SCALE_OFFSET.get(weight.type, 0) // 2] = scales
    if weight.type == Type.Q4_K:
        blocks[:, 1] = 7.5 * scales  # The minimum that centres them.
    return blocks
