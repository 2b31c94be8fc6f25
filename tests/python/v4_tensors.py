"""The tensors of DeepSeek V4, by the names and in the types that DeepSeek publishes."""

import math
import re

import numpy as np

import seeded
from tensors import FP4_BLOCK, Tensor, encode, pack_fp4

DRAFT_LAYER = "mtp.0."
IN_FP8 = re.compile(
    r"(attn\.(wq_a|wkv|wo_a|wo_b)|wq_b|shared_experts\.w\d|[eh]_proj|\.experts\.\d+\.w\d)\.weight"
)


def is_v4(config):
    return config["model_type"] == "deepseek_v4"


def shapes(config):
    hidden, vocab, layers = config["hidden_size"], config["vocab_size"], config["num_hidden_layers"]
    yield "embed.weight", (vocab, hidden)
    for layer in range(layers):
        yield from _under(f"layers.{layer}.", _layer_shapes(config, layer))
    yield from _last_shapes(config)
    yield "head.weight", (vocab, hidden)
    if config["num_nextn_predict_layers"]:
        for letter in "eh":
            yield f"{DRAFT_LAYER}{letter}norm.weight", (hidden,)
            yield f"{DRAFT_LAYER}{letter}_proj.weight", (hidden, hidden)
        yield from _under(DRAFT_LAYER, [*_layer_shapes(config, layers), *_last_shapes(config)])


def draw_table(config, key, name, shape):
    """One of the tensors that are not called "weight". Each is large enough to matter."""
    if name.endswith("tid2eid"):
        return Tensor("I64", _token_experts(key, shape, config["n_routed_experts"]))
    if name.endswith("_scale"):
        return encode(seeded.uniform(key, shape, 0.5, 1.5), "F32")
    deviations = {"bias": 0.2, "ape": 1.0, "sink": 2.0, "base": 2.0, "fn": shape[-1] ** -0.5}
    return encode(deviations[re.split("[._]", name)[-1]] * seeded.normal(key, shape), "F32")


def draw_fp4(key, stem, shape, deviation):
    code_deviation = 2.9  # Of all 16 codes, drawn evenly.
    exponent = 127 + round(math.log2(deviation / code_deviation))
    exponents = (
        exponent - 1 + seeded.integers(f"{key} scales", (shape[0], shape[1] // FP4_BLOCK), 3)
    )
    return {
        f"{stem}.weight": pack_fp4(seeded.integers(key, shape, 16)),
        f"{stem}.scale": Tensor("F8_E8M0", exponents.astype(np.uint8)),
    }


def _token_experts(key, shape, experts):
    """Flash's table repeats no expert in a row. With an odd number of experts, this one does."""
    if experts % 2:
        return seeded.integers(key, shape, experts)
    order = np.argsort(seeded.bits(key, (shape[0], experts)), axis=1)
    return order[:, : shape[1]].astype(np.int64)


def _under(prefix, named_shapes):
    return ((prefix + name, shape) for name, shape in named_shapes)


def _stream_shapes(config, name, outputs, scales):
    yield f"hc_{name}_fn", (outputs, config["hc_mult"] * config["hidden_size"])
    yield f"hc_{name}_base", (outputs,)
    yield f"hc_{name}_scale", (scales,)


def _last_shapes(config):
    yield from _stream_shapes(config, "head", config["hc_mult"], 1)
    yield "norm.weight", (config["hidden_size"],)


def _layer_shapes(config, layer):
    streams = config["hc_mult"]
    for branch, branch_shapes in (("attn", _attention_shapes), ("ffn", _expert_shapes)):
        yield from _stream_shapes(config, branch, (2 + streams) * streams, 3)
        yield f"{branch}_norm.weight", (config["hidden_size"],)
        yield from _under(f"{branch}.", branch_shapes(config, layer))


def _attention_shapes(config, layer):
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, grouped = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    yield "wq_a.weight", (rank, hidden)
    yield "q_norm.weight", (rank,)
    yield "wq_b.weight", (heads * width, rank)
    yield "wkv.weight", (width, hidden)
    yield "kv_norm.weight", (width,)
    yield "attn_sink", (heads,)
    yield "wo_a.weight", (grouped, heads * width // config["o_groups"])
    yield "wo_b.weight", (hidden, grouped)
    if ratio := config["compress_ratios"][layer]:
        yield from _under("compressor.", _compressor_shapes(hidden, ratio, width))
    if ratio == 4:
        heads, width = config["index_n_heads"], config["index_head_dim"]
        yield from _under("indexer.compressor.", _compressor_shapes(hidden, ratio, width))
        yield "indexer.wq_b.weight", (heads * width, rank)
        yield "indexer.weights_proj.weight", (heads, hidden)


def _compressor_shapes(hidden, ratio, width):
    inputs = 2 * width if ratio == 4 else width
    yield "wkv.weight", (inputs, hidden)
    yield "wgate.weight", (inputs, hidden)
    yield "ape", (ratio, inputs)
    yield "norm.weight", (width,)


def _expert_shapes(config, layer):
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    experts = config["n_routed_experts"]
    yield "gate.weight", (experts, hidden)
    if layer < config["num_hash_layers"]:
        yield "gate.tid2eid", (config["vocab_size"], config["num_experts_per_tok"])
    else:
        yield "gate.bias", (experts,)
    for prefix in (*(f"experts.{expert}" for expert in range(experts)), "shared_experts"):
        yield f"{prefix}.w1.weight", (width, hidden)
        yield f"{prefix}.w3.weight", (width, hidden)
        yield f"{prefix}.w2.weight", (hidden, width)
