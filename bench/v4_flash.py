"""DeepSeek-V4-Flash's keys and tensors in GGUF. Its first three layers are one of each kind.

The types are those of llama.cpp's converter, but a mix names the routed experts', and the head is
Q6_K: in BF16 it would outweigh a few layers.
"""

import math
from collections.abc import Iterator

import gguf

from weights import FAINT, Weight, mlp

VOCAB = 129280
HIDDEN = 4096
STREAMS = 4
HEADS = 64
HEAD_WIDTH = 512
RANK = 1024  # Of the queries, and of each group's output.
GROUPS = 8
INDEX_HEADS = 64
INDEX_WIDTH = 128
EXPERT_WIDTH = 2048
EXPERTS = 256
EXPERTS_PER_TOKEN = 6
HASHED_LAYERS = 1


def _ratio(layer: int) -> int:
    return 0 if layer == 0 else 4 if layer % 2 else 128


def describe(writer: gguf.GGUFWriter, layers: int, mix: str) -> None:
    whole = {
        "context_length": 1 << 20,
        "embedding_length": HIDDEN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD_WIDTH,
        "attention.value_length": HEAD_WIDTH,
        "attention.q_lora_rank": RANK,
        "attention.output_group_count": GROUPS,
        "attention.output_lora_rank": RANK,
        "attention.sliding_window": 128,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_WIDTH,
        "attention.indexer.top_k": 512,
        "rope.dimension_count": 64,
        "rope.scaling.original_context_length": 65536,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hash_layer_count": HASHED_LAYERS,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_count": EXPERTS,
        "expert_used_count": EXPERTS_PER_TOKEN,
        "expert_shared_count": 1,
        "expert_gating_func": 4,
    }
    real = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.compress_rope_freq_base": 160000,
        "rope.freq_base": 10000,
        "rope.scaling.factor": 16,
        "rope.scaling.yarn_beta_fast": 32,
        "rope.scaling.yarn_beta_slow": 1,
        "hyper_connection.epsilon": 1e-6,
        "expert_weights_scale": 1.5,
    }
    for key, number in whole.items():
        writer.add_uint32(f"deepseek4.{key}", number)
    for key, value in real.items():
        writer.add_float32(f"deepseek4.{key}", value)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_expert_weights_norm(True)
    writer.add_array("deepseek4.attention.compress_ratios", [_ratio(i) for i in range(layers)])
    writer.add_array("deepseek4.swiglu_clamp_exp", [10.0] * layers)


def weights(layers: int, mix: str) -> list[Weight]:
    listed = [Weight("token_embd.weight", (VOCAB, HIDDEN), "q8_0", math.sqrt(HIDDEN))]
    for layer in range(layers):
        for weight in (*_attention(_ratio(layer)), *_experts(layer, mix)):
            listed.append(weight._replace(name=f"blk.{layer}.{weight.name}"))
    listed += _streams("output_hc", STREAMS, 1)
    listed.append(Weight("output_norm.weight", (HIDDEN,), "f32"))
    listed.append(Weight("output.weight", (VOCAB, HIDDEN), "q6_k"))
    return listed


def _streams(name: str, width: int = STREAMS * (2 + STREAMS), parts: int = 3) -> Iterator[Weight]:
    yield Weight(f"{name}_fn.weight", (width, STREAMS * HIDDEN), "f32")
    yield Weight(f"{name}_base.weight", (width,), "f32", 0)
    yield Weight(f"{name}_scale.weight", (parts,), "f32")


def _compressor(name: str, ratio: int, width: int) -> Iterator[Weight]:
    inputs = 2 * width if ratio == 4 else width
    yield Weight(f"{name}_compressor_kv.weight", (inputs, HIDDEN), "bf16")
    yield Weight(f"{name}_compressor_gate.weight", (inputs, HIDDEN), "bf16")
    yield Weight(f"{name}_compressor_ape.weight", (ratio, inputs), "f32")
    yield Weight(f"{name}_compressor_norm.weight", (width,), "f32")


def _attention(ratio: int) -> Iterator[Weight]:
    yield from _streams("hc_attn")
    yield Weight("attn_norm.weight", (HIDDEN,), "f32")
    yield Weight("attn_q_a.weight", (RANK, HIDDEN), "q8_0")
    yield Weight("attn_q_a_norm.weight", (RANK,), "f32")
    yield Weight("attn_q_b.weight", (HEADS * HEAD_WIDTH, RANK), "q8_0")
    yield Weight("attn_kv.weight", (HEAD_WIDTH, HIDDEN), "q8_0")
    yield Weight("attn_kv_a_norm.weight", (HEAD_WIDTH,), "f32")
    yield Weight("attn_sinks.weight", (HEADS,), "f32")
    yield Weight("attn_output_a.weight", (GROUPS * RANK, HEADS // GROUPS * HEAD_WIDTH), "q8_0")
    yield Weight("attn_output_b.weight", (HIDDEN, GROUPS * RANK), "q8_0", FAINT)
    if ratio:
        yield from _compressor("attn", ratio, HEAD_WIDTH)
    if ratio == 4:
        yield from _compressor("indexer", ratio, INDEX_WIDTH)
        yield Weight("indexer.attn_q_b.weight", (INDEX_HEADS * INDEX_WIDTH, RANK), "q8_0")
        yield Weight("indexer.proj.weight", (INDEX_HEADS, HIDDEN), "bf16")


def _experts(layer: int, mix: str) -> Iterator[Weight]:
    yield from _streams("hc_ffn")
    yield Weight("ffn_norm.weight", (HIDDEN,), "f32")
    yield Weight("ffn_gate_inp.weight", (EXPERTS, HIDDEN), "bf16")
    if layer < HASHED_LAYERS:
        yield Weight("ffn_gate_tid2eid.weight", (VOCAB, EXPERTS_PER_TOKEN), "i32", choices=EXPERTS)
    else:
        yield Weight("exp_probs_b.bias", (EXPERTS,), "f32", 0)
    yield from mlp("_exps", HIDDEN, EXPERT_WIDTH, EXPERTS, type=mix)
    yield from mlp("_shexp", HIDDEN, EXPERT_WIDTH, type="q8_0")
