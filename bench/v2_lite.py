"""DeepSeek-V2-Lite's keys and tensors in GGUF. Its first layer is dense.

A mix is Q4_K_M as llama-quantize gives it, or one type with a Q6_K head.
"""

import math
from collections.abc import Iterator

import gguf

from block_types import TYPES
from weights import FAINT, Weight, mlp
from workload import VOCAB

HIDDEN = 2048
HEADS = 16
LATENT = 512
NOPE = 128
ROPE = 64
VALUE = 128
DENSE_WIDTH = 10944
EXPERT_WIDTH = 1408
EXPERTS = 64
EXPERTS_PER_TOKEN = 6
SHARED_EXPERTS = 2


def _widened(width: int, mix: str) -> int:
    """To whole blocks, so that the type serves the down projections too."""
    columns = TYPES[mix].columns if mix in TYPES else 1
    return math.ceil(width / columns) * columns


def describe(writer: gguf.GGUFWriter, layers: int, mix: str) -> None:
    writer.add_context_length(163840)
    writer.add_embedding_length(HIDDEN)
    writer.add_layer_norm_rms_eps(1e-6)

    # These files describe the absorbed form: one key and value head, as wide as the cache.
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(0)
    writer.add_kv_lora_rank(LATENT)
    writer.add_key_length(LATENT + ROPE)
    writer.add_value_length(LATENT)
    writer.add_key_length_mla(NOPE + ROPE)
    writer.add_value_length_mla(VALUE)

    writer.add_rope_dimension_count(ROPE)
    writer.add_rope_freq_base(10000)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(40)
    writer.add_rope_scaling_orig_ctx_len(4096)
    writer.add_rope_scaling_yarn_log_mul(0.1 * 0.707)

    writer.add_leading_dense_block_count(1)
    writer.add_feed_forward_length(_widened(DENSE_WIDTH, mix))
    writer.add_expert_feed_forward_length(_widened(EXPERT_WIDTH, mix))
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(EXPERTS_PER_TOKEN)
    writer.add_expert_shared_count(SHARED_EXPERTS)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)
    writer.add_expert_weights_scale(1.0)
    writer.add_expert_weights_norm(False)


def weights(layers: int, mix: str) -> list[Weight]:
    table = (VOCAB, HIDDEN)
    listed = [Weight("token_embd.weight", table, gain=math.sqrt(HIDDEN))]
    for layer in range(layers):
        for weight in _layer(layer == 0, mix):
            listed.append(weight._replace(name=f"blk.{layer}.{weight.name}"))
    listed.append(Weight("output_norm.weight", (HIDDEN,), "f32"))
    listed.append(Weight("output.weight", table, "q6_k"))
    return [each._replace(type=each.type or _type_of(each, layers, mix)) for each in listed]


def _layer(dense: bool, mix: str) -> Iterator[Weight]:
    yield Weight("attn_norm.weight", (HIDDEN,), "f32")
    yield Weight("attn_q.weight", (HEADS * (NOPE + ROPE), HIDDEN))
    yield Weight("attn_kv_a_mqa.weight", (LATENT + ROPE, HIDDEN))
    yield Weight("attn_kv_a_norm.weight", (LATENT,), "f32")
    yield Weight("attn_k_b.weight", (HEADS, LATENT, NOPE))
    yield Weight("attn_v_b.weight", (HEADS, VALUE, LATENT))
    yield Weight("attn_output.weight", (HIDDEN, HEADS * VALUE), gain=FAINT)
    yield Weight("ffn_norm.weight", (HIDDEN,), "f32")
    if dense:
        yield from mlp("", HIDDEN, _widened(DENSE_WIDTH, mix))
    else:
        yield Weight("ffn_gate_inp.weight", (EXPERTS, HIDDEN), "f32")
        width = _widened(EXPERT_WIDTH, mix)
        yield from mlp("_exps", HIDDEN, width, EXPERTS)
        yield from mlp("_shexp", HIDDEN, SHARED_EXPERTS * width)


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
