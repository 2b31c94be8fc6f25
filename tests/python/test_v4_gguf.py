"""`deepseek4` files as each converter writes them. test_gguf.py has llama.cpp's in float32."""

import json
import re

import gguf
import numpy as np
import pytest

import checkpoints
import commands
import engines
import gguf_files
import golden
import texts
from abyssal import _core
from abyssal._runtime.options import make_options
from gguf_files import Type

NAME = "awkward-v4"
DRAFT = "blk.5."
TOKENS = checkpoints.random_tokens(70)
EARLY_NAMES = {
    "output_hc_": "hc_head_",
    "attn_kv\\.": "attn_kv_latent.",
    "attn_compressor_": "attn_compress_",
    "indexer_compressor_": "indexer.compress_",
    "exp_probs_b.bias": "exp_probs_b.weight",
    "(hc_.*|sinks|ape)\\.weight": "\\1",
}


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("m") / "model.gguf"


def rename(model, patterns):
    for pattern, replacement in patterns.items():
        model.tensors = {re.sub(pattern, replacement, n): t for n, t in model.tensors.items()}
    return model


def keep(model, condition):
    model.tensors = {name: values for name, values in model.tensors.items() if condition(name)}
    return model


def without_draft_layer():
    return keep(gguf_files.build(NAME), lambda name: not name.startswith(DRAFT))


def with_joins_apart():
    model = gguf_files.build(NAME)
    halves = np.hsplit(model.tensors.pop(f"{DRAFT}nextn.eh_proj.weight"), 2)
    for letter, half in zip("eh", halves, strict=True):
        model.tensors[f"{DRAFT}nextn.{letter}_proj.weight"] = half
    return model


def with_the_draft_layer_of_ds4():
    patterns = {"shared_head_norm": "norm", f"{DRAFT}(nextn.)?": "mtp.0."}
    return rename(with_joins_apart(), patterns).set({".block_count": 5})


def with_groups_stacked():
    model = gguf_files.build(NAME)
    for name, values in model.tensors.items():
        if "attn_output_a" in name:
            model.tensors[name] = values.reshape(3, -1, values.shape[1])
    return model


def with_early_names_and_keys():
    absent = ("attention.compress_ratios", "hash_layer_count", "swiglu_clamp_shexp")
    keys = {f".{key}": None for key in (*absent, "expert_gating_func", "rope.scaling.type")}
    return rename(gguf_files.build(NAME), EARLY_NAMES).set(keys | {".swiglu_clamp_exp": 7.0})


def config_of(model, path):
    return json.loads(_core.gguf_config(model.write(path)))


@pytest.mark.parametrize(
    "build",
    [with_joins_apart, with_the_draft_layer_of_ds4, with_groups_stacked, with_early_names_and_keys],
)
def test_every_spelling_matches_transformers(path, build):
    llm = engines.load(build().write(path))
    assert golden.load(NAME).errors(llm).max() < golden.EXACT
    tokens, expected = golden.load_drafts(NAME)
    assert golden.relative_errors(llm.draft_logits(tokens), expected[-1]).max() < golden.EXACT


@pytest.mark.parametrize(
    ("blocks", "drafts"), [(5, None), (5, 1), (6, 1)], ids=["llama.cpp", "ds4", "ik"]
)
def test_the_tensors_tell_that_there_is_no_draft_layer(path, blocks, drafts):
    model = without_draft_layer().set({".block_count": blocks, ".nextn_predict_layers": drafts})
    config = config_of(model, path)
    assert (config["num_hidden_layers"], config["num_nextn_predict_layers"]) == (5, 0)


def test_a_draft_layer_may_share_the_models_last_weights(path):
    model = gguf_files.build(NAME)
    shared = {f"{DRAFT}nextn.shared_head_norm": "output_norm"}
    shared |= {f"{DRAFT}nextn.hc_head_{x}": f"output_hc_{x}" for x in ("fn", "base", "scale")}
    for own, models in shared.items():
        model.tensors[f"{own}.weight"] = model.tensors[f"{models}.weight"]
    expected = engines.load(model.write(path)).draft_logits(TOKENS)
    keep(model, lambda name: name.removesuffix(".weight") not in shared)
    assert np.array_equal(engines.load(model.write(path)).draft_logits(TOKENS), expected)


@pytest.mark.parametrize(
    ("build", "kept", "architecture"),
    [
        (with_joins_apart, f"{DRAFT}|token_embd|output", "deepseek4"),
        (with_the_draft_layer_of_ds4, "mtp", "deepseek4_mtp_support"),
        (without_draft_layer, "blk.0", "dflash"),
    ],
)
def test_a_drafter_alone_is_refused(path, build, kept, architecture):
    model = keep(build(), lambda name: re.match(kept, name))
    model.set({"general.architecture": architecture})
    assert "holds only a drafter" in engines.refusal(engines.load, model.write(path))


@pytest.mark.parametrize(
    ("keys", "file", "is_0731"),
    [
        ({}, "DeepSeek-V4-Flash-Q4.gguf", False),
        ({}, "DeepSeek-V4-Flash-0731-UD-IQ2_XXS.gguf", True),
        ({"general.name": "DeepSeek V4 Flash 0731"}, "model.gguf", True),
        ({"general.name": "a1b0731c"}, "model.gguf", False),
        ({".attention.compress_ratios": [128, 128, 4, 128, 4, 0, 0, 0]}, "model.gguf", True),
    ],
)
def test_the_release_shows_in_a_name_or_in_dsparks_ratios(path, keys, file, is_0731):
    config = config_of(without_draft_layer().set(keys), path.with_name(file))
    assert ("dspark_block_size" in config) == is_0731


def test_a_file_of_0731_drafts_with_a_layer_that_it_was_given(path):
    llm = engines.load(gguf_files.build(NAME).write(path.with_name("V4-0731.gguf")))
    assert len(llm.draft_logits(TOKENS)) == 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("swiglu_clamp_exp", [7.0, 7.0, 7.0, 8.0, 7.0]),
        ("swiglu_clamp_shexp", [0.0] * 5),
        ("swiglu_clamp_exp", None),
        ("attention.compress_ratios", [128, 128, 4, 128]),
        ("attention.compress_ratios", [128, 0, 4, 128, 4]),
        ("attention.compress_ratios", [128, 128, 128, 128, 4]),
        ("hash_layer_count", 2),
        ("expert_gating_func", 2),
        ("expert_group_count", 7),
        ("attention.value_length", 10),
        ("attention.head_count_kv", 2),
        ("hyper_connection.epsilon", None),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(path, key, value):
    model = gguf_files.build(NAME).set({f".{key}": value})
    assert f"deepseek4.{key}" in engines.refusal(engines.load, model.write(path))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("blk.2.indexer_compressor_ape.weight", None, "has no tensor"),
        ("blk.3.exp_probs_b.bias", None, "has no tensor"),
        ("blk.1.attn_sinks.weight", lambda values: values[:-1], "has the shape"),
        ("blk.0.ffn_gate_tid2eid.weight", np.float32, "must be I32"),
        ("blk.0.attn_kv.weight", np.int32, "must hold weights"),
        ("blk.0.engram_gate.weight", lambda _: np.ones(4, np.float32), "not supported"),
    ],
)
def test_a_faulty_tensor_is_named(path, name, change, cause):
    model = gguf_files.build(NAME)
    values = model.tensors.pop(name, None)
    if change:
        model.tensors[name] = change(values)
    message = engines.refusal(engines.load, model.write(path))
    assert name in message
    assert cause in message


def test_mxfp4_gives_the_bits_of_the_published_fp4(checkpoint, path):
    """Under q8 the experts of both stay as they are, and the rest is rounded alike."""
    model = gguf_files.build("deepseek-v4-fp4")
    for name, values in model.tensors.items():
        if "_exps" in name:
            model.tensors[name], model.types[name] = gguf.quantize(values, Type.MXFP4), Type.MXFP4
    published, from_gguf = (
        engines.load(each, weights="q8", cache="f32").logits(TOKENS)
        for each in (checkpoint("deepseek-v4-fp4"), model.write(path))
    )
    assert np.array_equal(from_gguf, published)


def test_a_file_in_low_bit_types_generates_and_converts(path):
    model = gguf_files.build("deepseek-v4", vocab_size=texts.VOCAB_SIZE, **gguf_files.WIDE_V4)
    model.quantize(gguf_files.low_bit_v4).add_vocabulary(tokenizer_pre="joyai-llm")
    model.set({"tokenizer.chat_template": None}).write(path)
    out = path.with_name("converted")
    _core.convert(path, out, make_options())
    model.tensors |= model.values
    model.types = {}
    floats = model.write(path.with_name("floats.gguf"))

    def results(llm):
        return np.concatenate([llm.logits(TOKENS), llm.draft_logits(TOKENS)])

    expected = results(engines.load(floats))
    assert np.array_equal(results(engines.exact(path)), expected)
    actual = results(engines.load(path, cache="f32"))
    assert np.array_equal(results(engines.load(out, cache="f32")), actual)
    # q8 rounds the activations in the same way, and the weights as well.
    rounded = results(engines.load(floats, weights="q8", cache="f32"))
    for rows in (slice(len(TOKENS)), slice(len(TOKENS), len(TOKENS) + 1)):
        errors = [golden.relative_errors(each, expected)[rows].mean() for each in (actual, rounded)]
        assert errors[0] < errors[1]

    sampling = commands.json_of("info", out)["default_sampling"]
    assert (sampling["temperature"], sampling.get("top_p")) == (1, None)
    reply = engines.load(path).chat([texts.user("Hello")], 5, ignore_eos=True)
    assert len(reply.token_ids) == 5
