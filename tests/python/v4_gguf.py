"""The keys and tensor names of `deepseek4`, which the `gguf` package doesn't know yet."""

import re

import numpy as np

from v4_tensors import DRAFT_LAYER

_KEYS = {
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.compress_ratios": "compress_ratios",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "hash_layer_count": "num_hash_layers",
}
_IN_LAYERS = {
    "attn.wq_a": "attn_q_a",
    "attn.q_norm": "attn_q_a_norm",
    "attn.wq_b": "attn_q_b",
    "attn.wkv": "attn_kv",
    "attn.kv_norm": "attn_kv_a_norm",
    "attn.attn_sink": "attn_sinks",
    "attn.wo_a": "attn_output_a",
    "attn.wo_b": "attn_output_b",
    "attn.indexer.wq_b": "indexer.attn_q_b",
    "attn.indexer.weights_proj": "indexer.proj",
    **{
        f"{published}.compressor.{part}": f"{owner}_compressor_{part.removeprefix('w')}"
        for published, owner in (("attn", "attn"), ("attn.indexer", "indexer"))
        for part in ("wkv", "wgate", "ape", "norm")
    },
    "ffn.gate": "ffn_gate_inp",
    "ffn.gate.bias": "exp_probs_b.bias",
    "ffn.gate.tid2eid": "ffn_gate_tid2eid",
    **{
        f"ffn.{experts}.{matrix}": f"ffn_{role}_{ending}"
        for experts, ending in (("experts", "exps"), ("shared_experts", "shexp"))
        for matrix, role in (("w1", "gate"), ("w3", "up"), ("w2", "down"))
    },
}
_OUTSIDE = {"embed": "token_embd", "head": "output", "norm": "output_norm"} | {
    f"hc_head_{part}": f"output_hc_{part}" for part in ("fn", "base", "scale")
}


def keys(config):
    """Those that other architectures lack, for `Model.set`."""
    limits = [config["swiglu_limit"]] * config["num_hidden_layers"]
    own = {f".{key}": config[name] for key, name in _KEYS.items()}
    return own | {".swiglu_clamp_exp": limits, ".swiglu_clamp_shexp": limits}


def name_of(published, layers):
    """The draft layer is block `layers`, as for llama.cpp."""
    stem = re.sub(r"experts\.\d+", "experts", published.removesuffix(".weight"))
    if stem in _OUTSIDE:
        return f"{_OUTSIDE[stem]}.weight"
    _, layer, stem = stem.replace(DRAFT_LAYER, f"layers.{layers}.").split(".", 2)
    if re.match("[eh]norm|[eh]_proj|hc_head|norm", stem):
        stem = "nextn.shared_head_norm" if stem == "norm" else f"nextn.{stem}"
    name = f"blk.{layer}.{_IN_LAYERS.get(stem, stem)}"
    return name if name.endswith(".bias") else f"{name}.weight"


def tensors(checkpoint):
    layers, stacks = checkpoint.config["num_hidden_layers"], {}
    for name, tensor in checkpoint.dequantized(draft_layer=True).tensors.items():
        values = tensor.data.astype(np.int32) if tensor.dtype == "I64" else tensor.data
        stacks.setdefault(name_of(name, layers), []).append(values)
    joined = {
        name: np.array(stack) if "_exps" in name else stack[0] for name, stack in stacks.items()
    }
    if checkpoint.config["num_nextn_predict_layers"]:
        halves = [joined.pop(f"blk.{layers}.nextn.{letter}_proj.weight") for letter in "eh"]
        joined[f"blk.{layers}.nextn.eh_proj.weight"] = np.hstack(halves)
    return joined
