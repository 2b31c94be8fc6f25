"""The tensors of DeepSeek V4 and V4.1, by the names and in the types that DeepSeek publishes."""

import math
import re

import numpy as np

import seeded
from tensors import FP4_BLOCK, Tensor, encode, pack_fp4

DRAFT_LAYERS = "mtp."
DRAFT_LAYER = "mtp.0."
IN_FP8 = re.compile(
    r"(attn\.(wq_a|wkv|wo_a|wo_b)|wq_b|shared_experts\.w\d|(e|h|main)_proj|\.experts\.\d+\.w\d"
    r"|engram\.(embed|wkv))\.weight"
)


def is_v4(config):
    """V4.1 too."""
    return config["model_type"] in ("deepseek_v4", "deepseek_v41")


def is_v41(config):
    return config["model_type"] == "deepseek_v41"


def has_fp4_experts(config):
    holder = config.get("quantization_config", {}) if is_v41(config) else config
    return holder.get("expert_dtype") == "fp4"


def shapes(config):
    hidden, vocab, layers = config["hidden_size"], config["vocab_size"], config["num_hidden_layers"]
    yield "embed.weight", (vocab, hidden)
    for layer in range(layers):
        yield from _under(f"layers.{layer}.", _layer_shapes(config, layer))
    yield from _last_shapes(config)
    yield "head.weight", (vocab, hidden)
    if config.get("dspark_target_layer_ids"):
        yield from _dspark_shapes(config)
    elif config["num_nextn_predict_layers"]:
        for letter in "eh":
            yield f"{DRAFT_LAYER}{letter}norm.weight", (hidden,)
            yield f"{DRAFT_LAYER}{letter}_proj.weight", (hidden, hidden)
        yield from _under(DRAFT_LAYER, [*_layer_shapes(config, layers), *_last_shapes(config)])


def draw_table(config, key, name, shape, dtype):
    """One of the tensors that are not called "weight". Each is large enough to matter."""
    if name.endswith("tid2eid"):
        return Tensor("I64", _token_experts(key, shape, config["n_routed_experts"]))
    if name.endswith(("q_weight", "k_weight")):
        return encode(seeded.normal(key, shape), dtype)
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
    if not is_v41(config):
        yield from _stream_shapes(config, "head", config["hc_mult"], 1)
    yield "norm.weight", (config["hidden_size"],)


def _dspark_shapes(config):
    hidden, rank = config["hidden_size"], config["dspark_markov_rank"]
    yield (
        f"{DRAFT_LAYER}main_proj.weight",
        (hidden, hidden * len(config["dspark_target_layer_ids"])),
    )
    yield f"{DRAFT_LAYER}main_norm.weight", (hidden,)
    own = config | {
        "n_routed_experts": config.get("dspark_n_routed_experts", config["n_routed_experts"])
    }
    # V4's `num_nextn_predict_layers` does not count them.
    for stage, layer in enumerate(
        range(config["num_hidden_layers"], len(config["compress_ratios"]))
    ):
        prefix = f"{DRAFT_LAYERS}{stage}."
        yield from _under(prefix, _layer_shapes(own, layer))
    yield from _under(prefix, _last_shapes(config))
    for factor in ("embed", "head") if is_v41(config) else ("markov_w1", "markov_w2"):
        yield f"{prefix}markov_head.{factor}.weight", (config["vocab_size"], rank)
    yield f"{prefix}confidence_head.proj.weight", (1, hidden + rank)


def _layer_shapes(config, layer):
    streams = config["hc_mult"]
    for branch, branch_shapes in (("attn", _attention_shapes), ("ffn", _expert_shapes)):
        yield from _stream_shapes(config, branch, (2 + streams) * streams, 3)
        yield f"{branch}_norm.weight", (config["hidden_size"],)
        yield from _under(f"{branch}.", branch_shapes(config, layer))
    if layer in config.get("engram_layer_ids", ()):
        yield from _under("engram.", _engram_shapes(config, layer))


def _engram_shapes(config, layer):
    hidden, streams, width = config["hidden_size"], config["hc_mult"], config["engram_head_dim"]
    rows = config["engram_num_embeddings"][config["engram_layer_ids"].index(layer)]
    rows_read = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
    yield "embed.weight", (rows, width)
    yield "wkv.weight", ((streams + 1) * hidden, rows_read * width)
    yield "q_weight", (streams, hidden)
    yield "k_weight", (streams, hidden)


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
    yield from (_shared_entry_shapes if is_v41(config) else _own_entry_shapes)(config, layer)


def _own_entry_shapes(config, layer):
    hidden, ratio = config["hidden_size"], config["compress_ratios"][layer]
    if ratio:
        yield from _under("compressor.", _compressor_shapes(hidden, ratio, config["head_dim"]))
    if ratio == 4:
        width = config["index_head_dim"]
        yield from _under("indexer.compressor.", _compressor_shapes(hidden, ratio, width))
        yield from _index_query_shapes(config)


def _shared_entry_shapes(config, layer):
    hidden, width = config["hidden_size"], config["head_dim"]
    if layer in config["kv_source_layer_ids"]:
        yield "compressor.wkv.weight", (width, hidden)
        if config["compress_ratios"][layer] > 1:
            yield "compressor.wgate.weight", (width, hidden)
        yield "compressor.norm.weight", (width,)
        yield "indexer.wk.weight", (config["index_head_dim"], width)
        yield "indexer.k_norm.weight", (config["index_head_dim"],)
    if layer in config["index_source_layer_ids"]:
        yield from _index_query_shapes(config)


def _index_query_shapes(config):
    heads = config["index_n_heads"]
    yield "indexer.wq_b.weight", (heads * config["index_head_dim"], config["q_lora_rank"])
    yield "indexer.weights_proj.weight", (heads, config["hidden_size"])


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
    if layer < config.get("num_hash_layers", 0):
        yield "gate.tid2eid", (config["vocab_size"], config["num_experts_per_tok"])
    else:
        yield "gate.bias", (experts,)
    for prefix in (*(f"experts.{expert}" for expert in range(experts)), "shared_experts"):
        yield f"{prefix}.w1.weight", (width, hidden)
        yield f"{prefix}.w3.weight", (width, hidden)
        yield f"{prefix}.w2.weight", (hidden, width)
