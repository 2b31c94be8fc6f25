"""Other ways to publish the same model, which must give the same logits."""

import dataclasses

import numpy as np
import pytest

import checkpoints
import engines
import golden
from tensors import encode


def assert_golden(folder, name):
    assert golden.load(name).errors(engines.exact(folder)).max() < golden.EXACT


# Each of these keys has the value that transformers gives its family by default.
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("deepseek-v2-lite", "scoring_func topk_method norm_topk_prob routed_scaling_factor"),
        ("deepseek-v2-lite", "n_group topk_group rope_theta rms_norm_eps tie_word_embeddings"),
        ("deepseek-v3", "scoring_func topk_method norm_topk_prob routed_scaling_factor"),
        ("deepseek-v3", "num_nextn_predict_layers moe_layer_freq hidden_act attention_bias"),
        ("deepseek-v3", "num_key_value_heads architectures torch_dtype"),
        ("kimi-k2", "scoring_func topk_method norm_topk_prob"),
        ("glm", "topk_method norm_topk_prob routed_scaling_factor n_group topk_group"),
        ("glm", "first_k_dense_replace rms_norm_eps"),
        ("youtu", "tie_word_embeddings rope_interleave"),
        ("qwen3", "head_dim"),
    ],
)
def test_an_absent_key_takes_its_own_family_default(tmp_path, name, keys):
    model = checkpoints.build(name)
    for key in keys.split():
        del model.config[key]
    assert_golden(model.write(tmp_path), name)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("deepseek-v2-lite", {"q_lora_rank": 0}),
        ("glm", {"head_dim": 64, "num_key_value_heads": 1}),
        ("glm", {"first_k_dense_replace": 2, "mlp_layer_types": ["dense", "sparse", "sparse"]}),
        ("moonlight", {"rope_scaling": None}),
    ],
)
def test_keys_that_say_the_same_or_do_not_apply(tmp_path, name, keys):
    model = checkpoints.build(name)
    model.config |= keys
    assert_golden(model.write(tmp_path), name)


@pytest.mark.parametrize("name", ["deepseek-v2", "llama", "qwen3"])
def test_rope_parameters_mean_the_same_as_rope_scaling(tmp_path, name):
    model = checkpoints.build(name)
    rope = model.config.pop("rope_scaling") | {"rope_theta": model.config.pop("rope_theta")}
    if "type" in rope:
        rope["rope_type"] = rope.pop("type")
    model.config["rope_parameters"] = rope
    assert_golden(model.write(tmp_path), name)


@pytest.mark.parametrize("name", ["deepseek-v3-fp8", "glm-fp8", "oblong-blocks-fp8", "kimi-k2.5"])
def test_quantised_weights_load_as_their_plain_dequantisation(checkpoint, tmp_path, name):
    plain = checkpoints.build(name).dequantized().write(tmp_path)
    tokens = golden.load(name).tokens
    assert np.array_equal(
        engines.exact(checkpoint(name)).logits(tokens), engines.exact(plain).logits(tokens)
    )


@pytest.mark.parametrize("weights", ["f32", "auto"])
def test_each_tensor_has_its_own_type(tmp_path, weights):
    """Here a tensor is float32 while its neighbours in a fused product are FP8."""
    model = checkpoints.build("deepseek-v3-fp8")
    plain = model.dequantized().tensors
    for ending in ("norm.weight", "q_a_proj.weight", "up_proj.weight", "3.down_proj.weight"):
        for name in [name for name in plain if name.endswith(ending)]:
            model.tensors[name] = plain[name]
            model.tensors.pop(f"{name}_scale_inv", None)
    llm = engines.load(model.write(tmp_path), weights=weights, cache="f32")
    assert golden.load("deepseek-v3-fp8").errors(llm).max() < golden.EXACT


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("weights", ["auto", "fp8", "q8", "bf16"])
def test_an_fp8_nan_in_a_weight_is_never_a_number(tmp_path, weights, code):
    model = checkpoints.build("deepseek-v3-fp8")
    model.tensors["model.layers.0.self_attn.o_proj.weight"].data[3, 5] = code
    folder = model.write(tmp_path)
    message = engines.refusal(lambda: engines.load(folder, weights=weights).logits([5, 6]))
    assert ("finite" if weights == "bf16" else "holds NaN") in message


def test_a_malformed_draft_layer_is_left_out(tmp_path):
    model = checkpoints.build("deepseek-v3")
    for name in model.tensors:
        if name.startswith("model.layers.3."):
            model.tensors[name] = encode([np.nan], "F32")
    assert_golden(model.write(tmp_path), "deepseek-v3")


@pytest.mark.parametrize("shards", [1, 40])
def test_the_number_of_shards_does_not_matter(tmp_path, shards):
    model = checkpoints.build("kimi-k2")
    model.variant = dataclasses.replace(model.variant, shards=shards)
    assert_golden(model.write(tmp_path), "kimi-k2")


def test_a_hub_cache_of_symbolic_links_loads(tmp_path):
    snapshot = checkpoints.build("deepseek-v2").write(tmp_path / "snapshots" / "0123abcd")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert_golden(snapshot, "deepseek-v2")


@pytest.mark.parametrize("file", ["config.json", "model-00002-of-00003.safetensors"])
def test_a_file_stands_for_its_folder(checkpoint, file):
    assert_golden(checkpoint("deepseek-v2") / file, "deepseek-v2")
