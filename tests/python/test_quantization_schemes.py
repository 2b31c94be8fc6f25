"""No setting of a checkpoint's quantisation is passed over."""

import copy
import json

import numpy as np
import pytest

import checkpoints
import engines
import golden
from abyssal import _core
from abyssal._runtime.options import make_options
from tensors import encode
from variants import INT4_EXPERTS, block_fp8, without

MLX = {"group_size": 64, "bits": 4}
FP8_WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}


def compressed(group=(), weights=(), **keys):
    scheme = copy.deepcopy(INT4_EXPERTS) | keys
    scheme["config_groups"]["group_0"].update(group)
    scheme["config_groups"]["group_0"]["weights"].update(weights)
    return scheme


def describe(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return _core.describe(folder, make_options())


@pytest.fixture(scope="module")
def plain():
    return checkpoints.build("deepseek-v3").config


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(group={"format": "nvfp4-pack-quantized"}), "nvfp4"),
        (compressed(group={"rotation": "hadamard"}), "rotation"),
        (compressed(weights={"dynamic": True}), "dynamic"),
        (
            compressed(weights=FP8_WEIGHTS | {"strategy": "channel"}, format="float-quantized"),
            "channel",
        ),
        (block_fp8(dense_dtype="fp4"), "dense_dtype"),
        (block_fp8(expert_dtype="nvfp4"), "expert_dtype"),
        (block_fp8(scale_fmt="e4m3"), "scale_fmt"),
        (without(block_fp8(), "weight_block_size"), "one scale for a whole tensor"),
        ({"quant_algo": "NVFP4"}, "ModelOpt"),
        (MLX, "MLX"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_setting_that_we_cannot_honour(tmp_path, plain, scheme, cause):
    message = engines.refusal(describe, tmp_path, plain | {"quantization_config": scheme})
    assert cause in message.replace(str(tmp_path), "")


def test_settings_that_change_no_weight_pass(tmp_path, plain):
    scheme = compressed(transform_config={}, sparsity_config={}, version="0.13", new_thing=False)
    assert describe(tmp_path, plain | {"quantization_config": scheme}).weights == "q4"


def test_the_other_keys_that_hold_a_scheme(tmp_path, plain):
    assert "MLX" in engines.refusal(describe, tmp_path, plain | {"quantization": MLX})
    assert describe(tmp_path, plain | {"compression_config": INT4_EXPERTS}).weights == "q4"


def test_kimi_may_have_its_scheme_at_the_top(tmp_path):
    folder = checkpoints.build("kimi-k2.5").write(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    both = config | {"quantization_config": block_fp8()}
    assert "another quantisation" in engines.refusal(describe, folder, both)
    assert describe(folder, config | {"quantization_config": INT4_EXPERTS}).weights == "q4"

    scheme = config["text_config"].pop("quantization_config")
    awq = config | {"quantization_config": {"quant_method": "awq"}}
    assert "awq" in engines.refusal(describe, folder, awq)
    assert describe(folder, config | {"quantization_config": scheme}).weights == "q4"
    assert golden.load("kimi-k2.5").errors(engines.exact(folder)).max() < golden.EXACT


def test_block_fp8_under_the_names_of_compressed_tensors(tmp_path):
    model = checkpoints.build("kimi-k2")
    model.config["quantization_config"] = compressed(weights=FP8_WEIGHTS, format="float-quantized")
    model.tensors = {name.removesuffix("_inv"): each for name, each in model.tensors.items()}
    folder = model.write(tmp_path)
    assert _core.describe(folder, make_options()).weights == "fp8"
    assert golden.load("kimi-k2").errors(engines.exact(folder)).max() < golden.EXACT


@pytest.mark.parametrize(
    ("ending", "scheme"), [("weight_scale_2", "NVFP4"), ("qweight", "AWQ"), ("scales", "MLX")]
)
def test_a_scheme_that_only_the_tensors_show(tmp_path, ending, scheme):
    def write(name):
        model = checkpoints.build(name)
        model.tensors[f"model.layers.0.mlp.up_proj.{ending}"] = encode(np.ones(1), "F32")
        return model.write(tmp_path / name)

    assert f"are in {scheme}" in engines.refusal(engines.load, write("qwen2"))
    sharded = write("deepseek-v2")
    assert f"are in {scheme}" in engines.refusal(_core.describe, sharded, make_options())
