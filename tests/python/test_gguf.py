"""GGUF files against the models that they were made from."""

import itertools
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest

import abyssal
import checkpoints
import engines
import gguf_files
import golden
import panels
from abyssal import _core
from abyssal._runtime.options import make_options
from commands import json_of
from gguf_files import QUANTIZED, WIDE_GQA, WIDE_MLA, IkType, Type
from variants import V4_VARIANTS

LATENT = ("deepseek-v2-lite", "deepseek-v2", "deepseek-v3", "moonlight", "glm", "youtu")
SPARSE = ("deepseek-v3.2", "glm-5", "glm-5.2")
DENSE = ("llama", "llama-tied", "qwen2", "qwen3")
TOKENS = checkpoints.random_tokens(40)
# Ours, and the tensors of the file that it stacks.
SOURCES = {
    "embedding": ["token_embd"],
    "head": ["output"],
    "attention.down": ["attn_q_a", "attn_kv_a_mqa"],
    "attention.query_up": ["attn_q_b"],
    "attention.key_absorb": ["attn_k_b"],
    "attention.key_up": ["attn_k_b"],
    "attention.value_up": ["attn_v_b"],
    "attention.output": ["attn_output"],
    **{f"mlp.{part}": [f"ffn_{part}"] for part in ("gate", "up", "down")},
    **{f"mlp.shared.{part}": [f"ffn_{part}_shexp"] for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}": [f"ffn_{part}_exps"] for part in ("gate", "up", "down")},
}


def converted(path, **options):
    out = path.with_suffix(".converted")
    _core.convert(path, out, make_options(**options))
    return out


def assert_exact_and_compact(path, stored, values, growth):
    """`stored` and `values` are the file's tensors as bytes and as floats."""
    weights = panels.read(converted(path))
    assert len(weights) >= 32
    for name, (held, size) in weights.items():
        layer = re.match(r"(?:layers\.(\d+)\.)?", name)[1]
        expert = re.search(r"experts\.(\d+)", name)
        sources = SOURCES[re.sub(r"layers\.\d+\.|\.\d+", "", name)]
        if part := re.search(r"down\.(\d)$", name):
            sources = [sources[int(part[1])]]
        names = [(f"blk.{layer}." if layer else "") + f"{source}.weight" for source in sources]
        which = int(expert[1]) if expert else ...
        expected = np.concatenate([values[each][which] for each in names])
        if name.endswith("key_up"):
            expected = expected.swapaxes(1, 2)
            assert size == 1.5 * expected.size
        else:
            assert size <= growth * sum(stored[each][which].nbytes for each in names), name
        np.testing.assert_array_equal(held.reshape(expected.shape), expected, name)


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        *((name, False) for name in (*LATENT, *SPARSE, *DENSE, *V4_VARIANTS)),
        *((name, True) for name in LATENT),
    ],
)
def test_a_float32_file_matches_transformers(tmp_path, name, fused):
    path = gguf_files.build(name, fused).write(tmp_path / "model.gguf")
    for chunk in (300, 7, 1):
        assert (
            golden.load(name).errors(engines.load(path, prefill_chunk=chunk)).max() < golden.EXACT
        )


@pytest.mark.parametrize("name", ["deepseek-v3", "glm", "deepseek-v3.2", "glm-5.2", "awkward-v4"])
def test_the_draft_layer_is_used(tmp_path, name):
    llm = engines.load(gguf_files.build(name).write(tmp_path / "model.gguf"))
    tokens, expected = golden.load_drafts(name)
    logits = np.array([llm.draft_logits(tokens[:length]) for length in golden.DRAFTED_LENGTHS])
    assert golden.relative_errors(logits, expected).max() < golden.EXACT


@pytest.mark.parametrize(("name", "kind"), [("deepseek-v3", Type.BF16), ("llama-tied", Type.F16)])
def test_sixteen_bit_floats_stay_as_they_are(tmp_path, name, kind):
    model = gguf_files.build(name)
    for tensor, values in model.tensors.items():
        if values.ndim > 1:
            model.tensors[tensor], model.types[tensor] = gguf.quantize(values.copy(), kind), kind
    path = model.write(tmp_path / "model.gguf")
    assert _core.describe(path, make_options()).weights == kind.name.lower()
    assert golden.load(name).errors(engines.load(path, cache="f32")).max() < golden.EXACT


def test_gate_and_up_may_share_a_tensor(tmp_path):
    model = gguf_files.build("deepseek-v2")
    for layer in (1, 2):
        halves = [
            model.tensors.pop(f"blk.{layer}.ffn_{each}_exps.weight") for each in ("gate", "up")
        ]
        model.tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    llm = engines.load(model.write(tmp_path / "model.gguf"))
    assert golden.load("deepseek-v2").errors(llm).max() < golden.EXACT


@pytest.mark.parametrize("kind", [*QUANTIZED, *IkType], ids=lambda kind: kind.name)
def test_every_type_keeps_its_values_and_nearly_its_size(tmp_path, kind):
    model = gguf_files.build("deepseek-v3", **WIDE_MLA).quantize(lambda _: kind)
    growth = 1.1 if kind in (Type.Q4_1, Type.Q5_1) else 1.05
    assert_exact_and_compact(model.write(tmp_path / "m.gguf"), model.tensors, model.values, growth)


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not installed")
def test_so_it_does_from_the_quantiser_of_llama_cpp(tmp_path):
    model = gguf_files.build("deepseek-v3", **WIDE_MLA)
    matrices = {
        name: values
        for name, values in model.tensors.items()
        if values.ndim > 1 and "gate_inp" not in name
    }
    importance = gguf.GGUFWriter(tmp_path / "imatrix.gguf", "imatrix")
    importance.add_array("imatrix.datasets", ["none"])
    importance.add_uint32("imatrix.chunk_count", 1)
    importance.add_uint32("imatrix.chunk_size", 1)
    for name, values in matrices.items():
        stacked = len(values) if values.ndim == 3 else 1
        importance.add_tensor(f"{name}.in_sum2", np.ones((stacked, values.shape[-1]), np.float32))
        importance.add_tensor(f"{name}.counts", np.ones((stacked, 1), np.float32))
    gguf_files.finish(importance)

    line = ["llama-quantize", "--imatrix", tmp_path / "imatrix.gguf"]
    in_layers = [name for name in matrices if name.startswith("blk.")]
    for name, kind in zip(in_layers, itertools.cycle(QUANTIZED)):
        line += ["--tensor-type", f"{name}={kind.name}"]
    path = tmp_path / "model.gguf"
    subprocess.run([*line, model.write(tmp_path / "floats.gguf"), path, "Q4_K_M"], check=True)
    tensors = gguf.GGUFReader(path).tensors
    assert {each.tensor_type for each in tensors} == {Type.F32, *QUANTIZED}
    stored = {each.name: each.data for each in tensors}
    values = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in tensors}
    assert_exact_and_compact(path, stored, values, 1.1)


@pytest.mark.parametrize(
    ("name", "fused", "sizes"),
    [("deepseek-v3", False, WIDE_MLA), ("deepseek-v3", True, WIDE_MLA), ("qwen2", False, WIDE_GQA)],
)
def test_mixed_types_compute_what_their_values_do(tmp_path, name, fused, sizes):
    # With all experts chosen, no rounding can change the routing.
    model = gguf_files.build(name, fused, **sizes).quantize(gguf_files.mixed)
    path = model.write(tmp_path / "mixed.gguf")
    model.tensors |= model.values
    model.types = {}
    floats = model.write(tmp_path / "floats.gguf")
    expected = engines.load(floats).logits(TOKENS)

    def error(file, **options):
        logits = engines.load(file, cache="f32", **options).logits(TOKENS)
        return golden.relative_errors(logits, expected).mean()

    assert error(path, weights="f32") == 0
    # q8 rounds the activations in the same way, and the weights as well.
    assert max(error(path), error(path, prefill_chunk=1)) < error(floats, weights="q8")
    np.testing.assert_array_equal(
        engines.load(converted(path)).logits(TOKENS), engines.load(path).logits(TOKENS)
    )


def test_a_conversion_keeps_what_only_gguf_says(tmp_path):
    folder = converted(gguf_files.build("llama").write(tmp_path / "model.gguf"))
    assert golden.load("llama").errors(engines.load(folder)).max() < golden.EXACT


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_or_their_folder_names_the_model(tmp_path, small_first_shard):
    options = {"split_max_tensors": 20, "small_first_shard": small_first_shard}
    gguf_files.build("deepseek-v2").write(tmp_path / "model.gguf", **options)
    shards = sorted(tmp_path.iterdir())
    for companion in ("mmproj-F16.gguf", "imatrix.gguf", "mtp-model.gguf", "config.json"):
        (tmp_path / companion).touch()
    for path in (shards[0], shards[-1], tmp_path):
        assert golden.load("deepseek-v2").errors(engines.load(path)).max() < golden.EXACT

    shards[1].unlink()
    assert shards[1].name in engines.refusal(engines.load, shards[0])
    shutil.copy(shards[2], shards[1])
    assert "'split.no' is 2, but must be 1" in engines.refusal(engines.load, shards[0])
    assert "shards" in engines.refusal(engines.load, shards[0].rename(tmp_path / "renamed.gguf"))
    assert "holds 2 GGUF models" in engines.refusal(engines.load, tmp_path)


def test_a_file_is_known_by_its_first_bytes(tmp_path):
    path = gguf_files.build("qwen2").write(tmp_path / "model.gguf").rename(tmp_path / "sha256-1f")
    assert json_of("info", path)["architecture"]["model_type"] == "qwen2"


def test_an_early_file_of_v3s_shape_routes_through_groups(tmp_path):
    model = gguf_files.build("deepseek-v3", num_nextn_predict_layers=0)
    for key in ("expert_group_count", "expert_group_used_count", "expert_gating_func"):
        del model.keys[f"deepseek2.{key}"]
    for key, value in {"block_count": 61, "expert_count": 256, "embedding_length": 7168}.items():
        model.keys[f"deepseek2.{key}"].value = value
    config = _core.gguf_config(model.write(tmp_path / "model.gguf"))
    for expected in ('"n_group": 8', '"topk_group": 4', '"scoring_func": "sigmoid"'):
        assert expected in config


def test_the_attention_factor_that_only_vllm_reads_is_ignored(tmp_path):
    model = gguf_files.build("qwen3")
    factor = gguf.GGUFValue(0.878, gguf.GGUFValueType.FLOAT32)
    model.keys["qwen3.rope.scaling.yarn_attn_factor"] = factor
    llm = engines.load(model.write(tmp_path / "model.gguf"))
    assert golden.load("qwen3").errors(llm).max() < golden.EXACT
    for key in ("qwen3.rope.scaling.attn_factor", "prism.hadamard.version"):
        model.keys[key] = factor
        assert key in engines.refusal(engines.load, model.write(tmp_path / "other.gguf"))
        del model.keys[key]


def test_its_formats_cannot_be_asked_for():
    with pytest.raises(abyssal.Error, match="weights must be"):
        _core.describe(_core.Shape("deepseek-v2-lite", 1), make_options(weights="q4_k"))
