"""DeepSeek V4's safetensors: the forms that they come in, and what is refused."""

import json
import re
import shutil

import numpy as np
import pytest

import checkpoints
import engines
import golden
import panels
from abyssal import _core
from abyssal._runtime.options import make_options
from tensors import Tensor, encode, extents_of
from variants import block_fp8, without

TOKENS = checkpoints.random_tokens(70)
TABLE = "layers.0.ffn.gate.tid2eid"


@pytest.fixture
def folder(tmp_path_factory):
    # Not `tmp_path`, which is named after the test and so could supply the words looked for.
    return tmp_path_factory.mktemp("m") / "m"


def convert(source, **options):
    _core.convert(source, source.with_name("converted"), make_options(**options))
    return source.with_name("converted")


@pytest.mark.parametrize("weights", ["auto", "q8"])
def test_fp4_experts_keep_their_values_and_their_size(folder, weights):
    model = checkpoints.build("deepseek-v4-fp4", index_n_heads=16)  # Whole panels, for `panels`.
    values = model.dequantized(draft_layer=True).tensors
    held = panels.read(convert(model.write(folder), weights=weights))
    experts = {name: each for name, each in held.items() if ".experts." in name}
    assert len(experts) == 4 * 4 * 3
    for name, (actual, size) in experts.items():
        stem, _, role = name.replace("draft", "mtp.0").replace("mlp", "ffn").rpartition(".")
        matrix = {"gate": "w1", "up": "w3", "down": "w2"}[role]
        np.testing.assert_array_equal(actual[0], values[f"{stem}.{matrix}.weight"].data, name)
        assert size == actual.size * 17 / 32


@pytest.mark.parametrize("scale_fmt", ["ue8m0", "float"])
def test_fp8_loses_no_precision_with_either_type_of_scale(tmp_path, scale_fmt):
    """The base models have FP8 experts, with float32 scales."""
    scheme = block_fp8(scale_fmt=scale_fmt)
    model = checkpoints.build("deepseek-v4-fp4", expert_dtype="fp8", quantization_config=scheme)
    expected = engines.exact(model.dequantized().write(tmp_path / "floats")).logits(TOKENS)
    llm = engines.load(model.write(tmp_path / "fp8"), cache="f32")
    assert golden.relative_errors(llm.logits(TOKENS), expected).max() < golden.EXACT


@pytest.mark.parametrize("chunk", [300, 1])
def test_the_published_formats_err_only_by_rounding_activations(checkpoint, chunk):
    """That is by 1/127 of about 3 standard deviations, at each of 6 products in a row."""
    llm = engines.load(checkpoint("deepseek-v4-fp4"), cache="f32", prefill_chunk=chunk)
    errors = golden.load("deepseek-v4-fp4").errors(llm)
    assert golden.EXACT < np.median(errors) < 6 * 3 / 127 / 12**0.5


@pytest.mark.parametrize("weights", ["fp8", "q8", "q4"])
def test_fp4_is_kept_wherever_the_config_declares_it(checkpoint, tmp_path, weights):
    published = checkpoint("deepseek-v4-fp4")
    expected = engines.load(published, weights=weights).logits(TOKENS[:9])
    moved = shutil.copytree(published, tmp_path / "moved")
    config = json.loads((moved / "config.json").read_text())
    config["quantization_config"]["expert_dtype"] = config.pop("expert_dtype")
    (moved / "config.json").write_text(json.dumps(config))
    assert np.array_equal(engines.load(moved, weights=weights).logits(TOKENS[:9]), expected)
    planned = (_core.describe(each, make_options(weights=weights)) for each in (published, moved))
    assert len({plan.memory.weights for plan in planned}) == 1


def test_a_folder_as_transformers_saves_it(folder):
    """With the names and keys that `save_pretrained` writes in 5.27.1."""
    model = checkpoints.build("awkward-v4")

    def saved(name):
        name = name.replace("embed.", "embed_tokens.").replace("hc_head_", "hc_head.hc_")
        return name if name == "head.weight" else "model." + name.replace("kv_norm", "norm")

    tensors = model.dequantized().tensors
    model.tensors = {saved(name): tensor for name, tensor in tensors.items()}
    given = model.config
    kinds = {4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
    share = {"partial_rotary_factor": 0.5}
    main = share | {"rope_type": "default", "rope_theta": given["rope_theta"]}
    compress = main | given["rope_scaling"] | {"rope_type": "yarn", "attention_factor": 1.0}
    compress["rope_theta"] = given["compress_rope_theta"]
    model.config = without(given, "compress_ratios", "num_hash_layers", "rope_scaling") | {
        **share,
        "layer_types": [kinds[ratio] for ratio in given["compress_ratios"][:-1]],
        "compress_rates": {kind: ratio for ratio, kind in kinds.items()},
        "mlp_layer_types": ["hash_moe"] * 3 + ["moe"] * 2,
        "rope_parameters": {"main": main, "compress": compress},
    }
    del model.config["qk_rope_head_dim"]  # It is saved too, but transformers goes by the share.
    assert golden.load("awkward-v4").errors(engines.exact(model.write(folder))).max() < golden.EXACT


def test_the_table_of_experts_may_have_32_bits(checkpoint, folder):
    model = checkpoints.build("deepseek-v4")
    model.tensors[TABLE] = Tensor("I32", model.tensors[TABLE].data.astype(np.int32))
    expected = engines.load(checkpoint("deepseek-v4")).logits(TOKENS)
    assert np.array_equal(engines.load(model.write(folder)).logits(TOKENS), expected)


@pytest.mark.parametrize("expert", [-1, 8, 2**32 + 1])
def test_a_table_that_names_no_expert_is_neither_run_nor_converted(folder, expert):
    model = checkpoints.build("deepseek-v4")
    model.tensors[TABLE].data[17, 2] = expert
    for action in (engines.load, convert):
        assert f"row 17 of the table {TABLE!r}" in engines.refusal(action, model.write(folder))


def test_a_converted_table_is_checked_even_without_checksums(folder):
    file = convert(checkpoints.build("deepseek-v4").write(folder)) / "model.abyssal"
    name = "layers.1.mlp.token_experts"
    begin, _ = extents_of(file)[name]
    data = bytearray(file.read_bytes())
    data[begin : begin + 4] = np.float32(8).tobytes()
    file.write_bytes(data)
    assert re.search(f"{name}.* is damaged", engines.refusal(engines.load, file.parent))
    older = data.replace(b'"format_version":"2"', b'"format_version":"1"')
    file.write_bytes(older.replace(b'"checksums"', b'"_hecksums"'))
    assert f"row 0 of the table {name!r}" in engines.refusal(engines.load, file.parent)


@pytest.mark.parametrize("weights", ["auto", "f32"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("layers.1.ffn.experts.3.w2.scale", "F8_E8M0"),
        ("layers.2.attn.wo_a.scale", "F8_E8M0"),
        ("layers.2.attn.wo_a.scale", "F32"),
    ],
)
def test_a_scale_of_nan_is_refused(folder, name, dtype, weights):
    model = checkpoints.build("deepseek-v4-fp4")
    model.tensors[name] = encode(model.tensors[name].floats(), dtype)
    model.tensors[name].data[-1, -1] = np.nan if dtype == "F32" else 255
    message = engines.refusal(engines.load, model.write(folder), weights=weights)
    assert name in message
    assert "NaN" in message


@pytest.mark.parametrize(
    ("name", "dtype", "cause"),
    [
        (TABLE, "F32", "must be I64 or I32"),
        ("layers.1.ffn.experts.0.w1.scale", "F8_E4M3", "must be F8_E8M0"),
        ("layers.1.attn.wq_a.weight", "I8", "unsupported type 'I8'"),
        ("layers.1.attn.compressor.ape", "I64", "unsupported type 'I64'"),
    ],
)
def test_a_type_that_would_be_misread_is_refused(folder, name, dtype, cause):
    model = checkpoints.build("deepseek-v4-fp4")
    model.tensors[name] = encode(np.ones(model.tensors[name].data.shape), dtype)
    message = engines.refusal(engines.load, model.write(folder))
    assert name in message
    assert cause in message


def test_fp4_must_have_whole_blocks(folder):
    model = checkpoints.build("deepseek-v4-fp4", moe_intermediate_size=48)
    assert "whole blocks of 32" in engines.refusal(engines.load, model.write(folder))


def test_a_checkpoint_that_has_lost_its_dspark_runs_without_it(checkpoint, folder):
    model = checkpoints.build("deepseek-v4", dspark_block_size=5)
    llm = engines.load(model.write(folder))
    assert np.array_equal(
        llm.logits(TOKENS), engines.load(checkpoint("deepseek-v4")).logits(TOKENS)
    )
    assert llm.generate([TOKENS], 4)[0].drafts == []
    assert "DSpark" in engines.refusal(engines.load, folder, draft_tokens=1)
