"""Builds the models of `variants` from a seed, and writes them as they would be published."""

import json
import math
from dataclasses import dataclass

import numpy as np

import seeded
import v4_tensors
import v41_files
from tensors import (
    INT4_GROUP,
    Tensor,
    dequantize_fp4,
    dequantize_fp8,
    dequantize_int4,
    encode,
    pack_int4,
    write_safetensors,
)
from v4_tensors import is_v4, is_v41
from variants import VARIANTS, Variant

# Attention over near-equal scores averages mistakes away, so queries are enlarged.
QUERY_GAINS = {"q_proj": 2.0, "q_b_proj": 2.0, "q_norm": 2.0}
NEVER_FP8 = ("embed_tokens", "lm_head", "head", "gate", "eh_proj", "weights_proj")
ROUTER_BIAS = "e_score_correction_bias"


@dataclass
class Checkpoint:
    """A model in memory. A test may edit `config` and `tensors` before it calls `write`."""

    variant: Variant
    config: dict
    tensors: dict[str, Tensor]

    def write(self, folder):
        config, tensors = self.config, self.tensors
        folder.mkdir(parents=True, exist_ok=True)
        if is_v41(config):
            (folder / "tokenizer.json").write_text(json.dumps(v41_files.tokenizer(self)))
            if self.variant.multimodal:
                tensors = tensors | v41_files.image_tensors(config, tensors)
            config = v41_files.nested(config)
        elif self.variant.multimodal:
            config, tensors = _wrap_as_multimodal(config, tensors)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        if self.variant.shards == 1:
            write_safetensors(folder / "model.safetensors", tensors)
        else:
            _write_shards(folder, tensors, self.variant.shards)
        return folder

    def dequantized(self, draft_layer=False):
        """The same model in plain float32, without the tensors that an engine must skip."""
        drafts = (f"model.layers.{self.config['num_hidden_layers']}.", v4_tensors.DRAFT_LAYERS)
        floats, tables = {}, {}
        for name, tensor in self.tensors.items():
            stem, _, suffix = name.rpartition(".")
            if name.startswith(drafts) and not draft_layer:
                continue
            if tensor.dtype == "F8_E4M3":
                scales = self.tensors[f"{stem}.{_scale_suffix(self.config)}"]
                floats[name] = dequantize_fp8(tensor, scales, _fp8_block(self.config, stem))
            elif tensor.dtype == "I8":
                floats[name] = dequantize_fp4(tensor, self.tensors[f"{stem}.scale"])
            elif suffix == "weight_packed":
                scales = self.tensors[f"{stem}.weight_scale"]
                floats[f"{stem}.weight"] = dequantize_int4(tensor, scales)
            elif suffix in ("weight", "bias", "q_weight", "k_weight", ROUTER_BIAS):
                floats[name] = tensor.floats()
            elif is_v4(self.config) and suffix != "scale":
                tables[name] = tensor
        config = {key: value for key, value in self.config.items() if key != "quantization_config"}
        config["dtype" if "dtype" in config else "torch_dtype"] = "float32"
        tensors = {name: Tensor("F32", values) for name, values in floats.items()} | tables
        return Checkpoint(Variant(config, dtype="F32"), config, tensors)


def build(name, leaves_out=lambda tensor: False, **config_changes):
    """The variant `name`. Its tensors follow any change of size, such as `vocab_size=300`."""
    variant = VARIANTS[name]
    config = json.loads(json.dumps(variant.config | config_changes))
    tensors = {}
    for tensor_name, shape in v4_tensors.shapes(config) if is_v4(config) else _shapes(config):
        if not leaves_out(tensor_name):
            tensors |= _draw(variant, config, tensor_name, shape)
    return Checkpoint(variant, config, tensors)


def random_tokens(count, seed=0, vocab_size=96):
    return seeded.integers(f"tokens {seed}", (count,), vocab_size).tolist()


def _shapes(config):
    hidden, vocab, layers = config["hidden_size"], config["vocab_size"], config["num_hidden_layers"]
    yield "model.embed_tokens.weight", (vocab, hidden)
    for layer in range(layers + config.get("num_nextn_predict_layers", 0)):
        for name, shape in _layer_shapes(config, layer):
            yield f"model.layers.{layer}.{name}", shape
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (vocab, hidden)


def _layer_shapes(config, layer):
    hidden = config["hidden_size"]
    yield "input_layernorm.weight", (hidden,)
    for name, shape in _mla_shapes(config) if "kv_lora_rank" in config else _gqa_shapes(config):
        yield f"self_attn.{name}", shape
    if "index_topk" in config and config.get("indexer_types", [])[layer : layer + 1] != ["shared"]:
        for name, shape in _indexer_shapes(config):
            yield f"self_attn.indexer.{name}", shape
    yield "post_attention_layernorm.weight", (hidden,)
    if "n_routed_experts" in config and layer >= config["first_k_dense_replace"]:
        yield from _moe_shapes(config)
    else:
        yield from _mlp_shapes("mlp", hidden, config["intermediate_size"])
    if layer >= config["num_hidden_layers"]:
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            yield f"{norm}.weight", (hidden,)
        yield "eh_proj.weight", (hidden, 2 * hidden)
        yield "embed_tokens.weight", (config["vocab_size"], hidden)
        yield "shared_head.head.weight", (config["vocab_size"], hidden)


def _mla_shapes(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    if q_rank:
        yield "q_a_proj.weight", (q_rank, hidden)
        yield "q_a_layernorm.weight", (q_rank,)
        yield "q_b_proj.weight", (heads * (nope + rope), q_rank)
    else:
        yield "q_proj.weight", (heads * (nope + rope), hidden)
    yield "kv_a_proj_with_mqa.weight", (kv_rank + rope, hidden)
    yield "kv_a_layernorm.weight", (kv_rank,)
    yield "kv_b_proj.weight", (heads * (nope + value), kv_rank)
    yield "o_proj.weight", (hidden, heads * value)
    if config["model_type"] == "kimi_k2":
        yield "rotary_emb.inv_freq", (rope // 2,)


def _indexer_shapes(config):
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    yield "wq_b.weight", (heads * width, config["q_lora_rank"])
    yield "wk.weight", (width, hidden)
    yield "k_norm.weight", (width,)
    yield "k_norm.bias", (width,)
    yield "weights_proj.weight", (heads, hidden)


def _gqa_shapes(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    kv_heads, head_dim = config["num_key_value_heads"], config.get("head_dim", hidden // heads)
    for name, count in (("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)):
        yield f"{name}.weight", (count * head_dim, hidden)
        if config["model_type"] == "qwen2":
            yield f"{name}.bias", (count * head_dim,)
    if config["model_type"] == "qwen3":
        yield "q_norm.weight", (head_dim,)
        yield "k_norm.weight", (head_dim,)
    yield "o_proj.weight", (hidden, heads * head_dim)


def _moe_shapes(config):
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    experts = config["n_routed_experts"]
    yield "mlp.gate.weight", (experts, hidden)
    if config["topk_method"] == "noaux_tc":
        yield f"mlp.gate.{ROUTER_BIAS}", (experts,)
    for expert in range(experts):
        yield from _mlp_shapes(f"mlp.experts.{expert}", hidden, width)
    yield from _mlp_shapes("mlp.shared_experts", hidden, config["n_shared_experts"] * width)


def _mlp_shapes(prefix, hidden, width):
    yield f"{prefix}.gate_proj.weight", (width, hidden)
    yield f"{prefix}.up_proj.weight", (width, hidden)
    yield f"{prefix}.down_proj.weight", (hidden, width)


def _draw(variant, config, name, shape):
    """The tensors that store one weight."""
    key = f"{variant.seed} {name}"
    stem, _, suffix = name.rpartition(".")
    module = stem.rpartition(".")[2]
    gain = (QUERY_GAINS | variant.gains).get(module, 1.0)
    if is_v4(config) and suffix != "weight":
        return {name: v4_tensors.draw_table(config, key, name, shape, variant.dtype)}
    if suffix == ROUTER_BIAS:
        return {name: encode(0.1 * seeded.normal(key, shape), "F32")}
    if suffix == "bias":
        return {name: encode(0.5 * seeded.normal(key, shape), variant.dtype)}
    if len(shape) == 1:
        return {name: encode(gain * seeded.uniform(key, shape, 0.5, 1.5), variant.dtype)}

    deviation = gain / math.sqrt(shape[1])
    quantization = config.get("quantization_config", {})
    if v4_tensors.has_fp4_experts(config) and ".experts." in name:
        return v4_tensors.draw_fp4(key, stem, shape, deviation)
    in_fp8 = v4_tensors.IN_FP8.search(name) if is_v4(config) else module not in NEVER_FP8
    if quantization.get("quant_method") == "fp8" and in_fp8:
        return _draw_fp8(key, stem, shape, deviation, config)
    if quantization.get("quant_method") == "compressed-tensors" and ".experts." in name:
        return _draw_int4(key, stem, shape, deviation)
    return {name: encode(deviation * seeded.normal(key, shape), variant.dtype)}


def _scale_suffix(config):
    return "scale" if is_v4(config) else "weight_scale_inv"


def _fp8_block(config, stem):
    rows, columns = config["quantization_config"]["weight_block_size"]
    return (1 if stem.endswith("engram.embed") else rows), columns


def _draw_fp8(key, stem, shape, deviation, config):
    quantization = config["quantization_config"]
    code_deviation = 140  # The tails reach E4M3's largest value.
    block = _fp8_block(config, stem)
    blocks = (math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1]))
    scales = seeded.uniform(f"{key} scales", blocks, 0.5, 1.5) * deviation / code_deviation
    if in_powers := quantization.get("scale_fmt") == "ue8m0":
        scales = np.ldexp(0.5, np.frexp(scales * math.sqrt(2))[1])
    scale_type = "F8_E8M0" if in_powers and is_v4(config) else "F32"
    return {
        f"{stem}.weight": encode(code_deviation * seeded.normal(key, shape), "F8_E4M3"),
        f"{stem}.{_scale_suffix(config)}": encode(scales, scale_type),
    }


def _draw_int4(key, stem, shape, deviation):
    level_deviation = 4.6  # Of integers spread evenly from -8 to 7.
    groups = (shape[0], shape[1] // INT4_GROUP)
    scales = seeded.uniform(f"{key} scales", groups, 0.5, 1.5) * deviation / level_deviation
    return {
        f"{stem}.weight_packed": pack_int4(seeded.integers(key, shape, 16) - 8),
        f"{stem}.weight_scale": encode(scales, "BF16"),
        f"{stem}.weight_shape": Tensor("I32", np.array(shape, np.int32)),
    }


def _wrap_as_multimodal(text_config, text_tensors):
    config = {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "text_config": text_config,
        "vision_config": {"patch_size": 14},
    }
    for key in ("bos_token_id", "eos_token_id", "tie_word_embeddings"):
        config[key] = text_config[key]
    tensors = {f"language_model.{name}": tensor for name, tensor in text_tensors.items()}
    tensors["vision_tower.patch_embed.proj.weight"] = encode(np.ones((4, 3, 14, 14)), "BF16")
    tensors["mm_projector.proj.0.weight"] = encode(np.ones((8, 8)), "BF16")
    return config, tensors


def _write_shards(folder, tensors, count):
    # Dealt in turn, which parts every weight from its scales.
    files = [f"model-{shard + 1:05}-of-{count:05}.safetensors" for shard in range(count)]
    weight_map = {name: files[position % count] for position, name in enumerate(tensors)}
    for file in files:
        shard = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        write_safetensors(folder / file, shard)
    total_size = sum(tensor.data.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
