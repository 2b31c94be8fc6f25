"""A broken checkpoint is refused in one line that names the file, tensor or key at fault."""

import json

import numpy as np
import pytest

import checkpoints
import engines
from tensors import Tensor, encode, read_container, write_container
from variants import INT4_EXPERTS, block_fp8, yarn

SHARD = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"
ATTENTION = "model.layers.1.self_attn"
EXPERT = "model.layers.2.mlp.experts.11"


@pytest.fixture
def folder(tmp_path_factory):
    # Not `tmp_path`, which is named after the test and so could supply the words looked for.
    return tmp_path_factory.mktemp("m") / "m"


@pytest.fixture
def sharded(folder):
    return checkpoints.build("deepseek-v2").write(folder)


def refusal(folder):
    return engines.refusal(engines.load, folder)


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("file", [SHARD, "config.json"])
def test_missing_file(sharded, file):
    (sharded / file).unlink()
    assert file in refusal(sharded)


def test_folder_without_weights(folder):
    (checkpoints.build("qwen2").write(folder) / "model.safetensors").unlink()
    assert "safetensors" in refusal(folder)


@pytest.mark.parametrize("kept", [0, 5, 8, 200, -20000, -1])
def test_truncated_shard(sharded, kept):
    (sharded / SHARD).write_bytes((sharded / SHARD).read_bytes()[:kept])
    assert SHARD in refusal(sharded)


def test_git_lfs_pointer(sharded):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4302350\n"
    (sharded / SHARD).write_text(pointer)
    message = refusal(sharded)
    assert SHARD in message
    assert "LFS" in message


@pytest.mark.parametrize("path", ["../{shard}", "{parent}/{shard}", "sub/../../{shard}"])
def test_shard_outside_the_folder(sharded, path):
    """The shard is sound and is where the index says, so only the guard stands in the way."""
    (sharded / "sub").mkdir()
    (sharded / SHARD).rename(sharded.parent / SHARD)
    path = path.format(parent=sharded.parent, shard=SHARD)
    (sharded / INDEX).write_text((sharded / INDEX).read_text().replace(SHARD, path))
    message = refusal(sharded)
    assert SHARD in message
    assert "outside" in message


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 50000], ids=["empty", "cut", "list", "deep"])
def test_malformed_json(sharded, file, text):
    (sharded / file).write_text(text)
    assert file in refusal(sharded)


@pytest.mark.parametrize(
    "entry",
    [
        {"data_offsets": [0, 2**40]},
        {"data_offsets": [2**63, 2**63 + 128]},
        {"data_offsets": [128, 0]},
        {"data_offsets": [-128, 0]},
        {"data_offsets": []},
        {"shape": [2**32, 2**32]},
        {"shape": [-64]},
        {"shape": "64"},
        {"dtype": "F32"},
    ],
    ids=str,
)
def test_header_that_contradicts_the_file(sharded, entry):
    header, payload = read_container(sharded / SHARD)
    header["model.layers.0.input_layernorm.weight"] |= entry
    write_container(sharded / SHARD, header, payload)
    assert SHARD in refusal(sharded)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("deepseek-v3", "lm_head.weight"),
        ("deepseek-v3", f"{EXPERT}.down_proj.weight"),
        ("deepseek-v3", "model.layers.2.mlp.gate.e_score_correction_bias"),
        ("kimi-k2", f"{ATTENTION}.kv_b_proj.weight_scale_inv"),
        ("kimi-k2.5", f"{EXPERT}.up_proj.weight_scale"),
        ("deepseek-v4", "layers.1.ffn.gate.tid2eid"),
        ("deepseek-v4-fp4", "layers.1.attn.wo_a.scale"),
        ("deepseek-v4-fp4", "layers.2.ffn.experts.3.w3.scale"),
        ("qwen2", f"{ATTENTION}.k_proj.bias"),
        ("qwen3", f"{ATTENTION}.k_norm.weight"),
    ],
)
def test_missing_tensor(folder, name, tensor):
    model = checkpoints.build(name)
    del model.tensors[tensor]
    assert tensor in refusal(model.write(folder))


@pytest.mark.parametrize(
    ("name", "tensor", "reshape"),
    [
        ("deepseek-v3", f"{ATTENTION}.kv_b_proj.weight", np.transpose),
        ("deepseek-v3", f"{EXPERT}.down_proj.weight", np.ravel),
        ("deepseek-v3", "model.embed_tokens.weight", lambda data: data[:-1]),
        ("deepseek-v3", "model.norm.weight", lambda data: data[:0]),
        ("glm-fp8", f"{ATTENTION}.kv_b_proj.weight_scale_inv", lambda data: data[:-1]),
        ("kimi-k2.5", f"{EXPERT}.up_proj.weight_packed", np.transpose),
        ("kimi-k2.5", f"{EXPERT}.up_proj.weight_scale", np.transpose),
        ("deepseek-v4", "layers.1.attn.compressor.ape", np.transpose),
        ("deepseek-v4", "layers.0.ffn.gate.tid2eid", lambda data: data[:-1]),
        ("deepseek-v4-fp4", "layers.2.ffn.experts.3.w3.weight", np.transpose),
        ("deepseek-v4-fp4", "layers.2.ffn.experts.3.w3.scale", lambda data: data.repeat(2, 1)),
    ],
)
def test_wrong_shape(folder, name, tensor, reshape):
    model = checkpoints.build(name)
    model.tensors[tensor] = Tensor(model.tensors[tensor].dtype, reshape(model.tensors[tensor].data))
    assert tensor in refusal(model.write(folder))


def test_unsupported_element_type(folder):
    model, tensor = checkpoints.build("llama"), f"{ATTENTION}.o_proj.weight"
    model.tensors[tensor] = encode(np.zeros(model.tensors[tensor].data.shape), "U8")
    message = refusal(model.write(folder))
    assert tensor in message
    assert "U8" in message


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek-v3", "hidden_size", 0),
        ("deepseek-v3", "hidden_size", 2**40),
        ("deepseek-v3", "hidden_size", 64.5),
        ("deepseek-v3", "hidden_size", "64"),
        ("deepseek-v3", "hidden_size", None),
        ("deepseek-v3", "vocab_size", -96),
        ("deepseek-v3", "num_hidden_layers", 0),
        ("deepseek-v3", "num_hidden_layers", 2**31 - 1),
        ("deepseek-v3", "num_attention_heads", 0),
        ("deepseek-v3", "kv_lora_rank", 0),
        ("deepseek-v3", "qk_rope_head_dim", 15),
        ("deepseek-v3", "max_position_embeddings", 0),
        ("deepseek-v3", "rms_norm_eps", -1e-6),
        ("deepseek-v3", "rope_theta", 0),
        ("deepseek-v3", "num_experts_per_tok", 0),
        ("deepseek-v3", "num_experts_per_tok", 9),  # Two groups of four hold only eight.
        ("deepseek-v3", "n_group", 0),
        ("deepseek-v3", "n_group", 3),
        ("deepseek-v3", "topk_group", 5),
        ("deepseek-v3", "first_k_dense_replace", -1),
        ("deepseek-v3", "moe_layer_freq", 0),
        ("deepseek-v3", "topk_method", "lottery"),
        ("deepseek-v3", "scoring_func", "tanh"),
        ("deepseek-v3", "hidden_act", "gelu"),
        ("deepseek-v3", "attention_bias", True),
        ("deepseek-v3", "tie_word_embeddings", "no"),
        ("deepseek-v2", "norm_topk_prob", True),  # The references disagree on what it means there.
        ("deepseek-v4", "compress_ratios", [0, 4, 128]),
        ("deepseek-v4", "compress_ratios", [0, 4, 64, 4]),
        ("deepseek-v4", "mlp_layer_types", ["moe", "hash_moe", "moe", "moe"]),
        ("deepseek-v4", "o_groups", 3),
        ("deepseek-v4", "qk_rope_head_dim", 34),
        ("deepseek-v4", "index_head_dim", 8),
        ("deepseek-v4", "sliding_window", 0),
        ("deepseek-v4", "hc_mult", 1000),
        ("deepseek-v4", "swiglu_limit", 0),
        ("glm", "mlp_layer_types", ["dense"]),
        ("llama", "num_key_value_heads", 4),
        ("qwen2", "use_sliding_window", True),
    ],
)
def test_impossible_config_value(folder, name, key, value):
    model = checkpoints.build(name)
    model.config[key] = value
    assert key in refusal(model.write(folder))


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("model_type", "mamba", "mamba"),
        ("model_type", "two\nlines", "model_type"),
        ("rope_scaling", {"type": "longrope", "factor": 4}, "longrope"),
        ("rope_scaling", yarn(0), "factor"),
        ("quantization_config", {"quant_method": "awq"}, "awq"),
        ("quantization_config", block_fp8(0, 0), "weight_block_size"),
        ("quantization_config", INT4_EXPERTS | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
    ],
)
def test_unsupported_architecture_or_scheme(folder, key, value, named):
    model = checkpoints.build("kimi-k2")
    model.config[key] = value
    assert named in refusal(model.write(folder))


@pytest.mark.parametrize(("key", "value"), [("symmetric", False), ("num_bits", 8)])
def test_other_integer_schemes_are_not_misread(folder, key, value):
    model = checkpoints.build("kimi-k2.5")
    model.config["quantization_config"]["config_groups"]["group_0"]["weights"][key] = value
    assert key in refusal(model.write(folder))


@pytest.mark.parametrize("key", ["model_type", "hidden_size", "vocab_size"])
def test_missing_config_key(sharded, key):
    edit_json(sharded / "config.json", lambda config: config.pop(key))
    assert key in refusal(sharded)
