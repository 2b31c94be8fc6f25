"""`deepseek41` files in each layout."""

import copy
import functools
import json

import gguf
import numpy as np
import pytest

import checkpoints
import commands
import engines
import golden
import texts
from abyssal import _core
from abyssal._runtime.options import make_options
from gguf_files import QUANTIZED, IkType, Type
from v41_gguf import JOINED, ds4, llama_cpp, vcruz305, wide
from variants import V41_VARIANTS

FP4 = "deepseek-v4.1-fp4"
TOKENS = checkpoints.random_tokens(40)
ON_DISK = {"memory": "1TiB"}  # Under any limit, the tables stay in their files.
SMALL = {
    "num_hidden_layers": 2,
    "compress_ratios": [2, 1, 0, 0, 0],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1],
    "candidate_source_layer_id": 1,
    "engram_layer_ids": [0, 1],
    "dspark_target_layer_ids": [1],
}


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("m") / "model.gguf"


@functools.cache
def _small(layout, **changes):
    def is_draft(tensor):
        return tensor.startswith("mtp.")

    return layout(checkpoints.build(FP4, is_draft, **SMALL | changes))


def small(layout=llama_cpp, **changes):
    return copy.deepcopy(_small(layout, **changes))


def convert(path, **options):
    _core.convert(path, path.with_name("converted"), make_options(**options))
    return path.with_name("converted")


def refusal(model, path):
    return engines.refusal(engines.bare, model.write(path))


@pytest.mark.parametrize(
    ("layout", "name"),
    [*((llama_cpp, name) for name in V41_VARIANTS), (vcruz305, "awkward-v4.1"), (ds4, FP4)],
)
def test_every_layout_gives_the_golden_logits(path, layout, name):
    first = layout(checkpoints.build(name)).write(path, split_max_tensors=50)
    llm = engines.exact(first)
    assert golden.load(name).errors(llm).max() < golden.EXACT
    for other in (first, convert(first)):
        on_disk = engines.exact(other, **ON_DISK)
        assert on_disk._engine.info.memory.disk_tables > 0
        assert np.array_equal(on_disk.logits(TOKENS), llm.logits(TOKENS))


@pytest.mark.parametrize(
    "kind", [Type.F16, Type.BF16, *QUANTIZED, IkType.IQ3_K, IkType.IQ4_KS], ids=lambda k: k.name
)
def test_a_table_of_any_type_gives_its_dequantised_rows(path, kind):
    model = small(engram_head_dim=256)
    if kind in (Type.F16, Type.BF16):
        model.tensors[JOINED], model.types[JOINED] = (
            gguf.quantize(model.tensors[JOINED], kind),
            kind,
        )
        model.values[JOINED] = gguf.dequantize(model.tensors[JOINED], kind)
    else:
        model.quantize(lambda name: kind if name == JOINED else None)
    model.write(path)
    model.tensors, model.types = model.tensors | model.values, {}
    expected = engines.load(model.write(path.with_name("floats.gguf"))).logits(TOKENS)
    for each, options in [(path, {}), (path, ON_DISK), (convert(path), ON_DISK)]:
        assert np.array_equal(engines.load(each, **options).logits(TOKENS), expected)


@pytest.mark.parametrize("layout", [llama_cpp, vcruz305])
def test_a_quantiser_may_round_every_matrix(path, layout):
    model = small(layout).quantize(lambda name: Type.MXFP4 if "_exps" in name else Type.Q8_0)
    model.write(path)
    assert np.isfinite(engines.load(path).logits(TOKENS)).all()
    model.tensors, model.types = model.tensors | model.values, {}
    expected = engines.exact(model.write(path.with_name("floats.gguf"))).logits(TOKENS)
    assert np.array_equal(engines.exact(path).logits(TOKENS), expected)


def test_a_model_may_lack_engram_and_candidates(path):
    def is_absent(name):
        return any(word in name for word in ("engram", "ple.", "per_layer", "candidate"))

    model = small()
    model.set({key: None for key in model.keys if is_absent(key)})
    model.tensors = {name: each for name, each in model.tensors.items() if not is_absent(name)}
    changes = SMALL | {"engram_layer_ids": [], "candidate_source_layer_id": -1}
    folder = checkpoints.build(FP4, **changes).dequantized().write(path.with_name("folder"))
    expected = engines.exact(folder, draft_tokens=0).logits(TOKENS)
    assert np.array_equal(engines.exact(model.write(path)).logits(TOKENS), expected)


def test_only_flash_may_leave_its_candidates_unsaid(path):
    model = small(vcruz305)
    model.set({key: None for key in model.keys if "candidate" in key})
    assert "only a file of V4.1-Flash" in refusal(model, path)
    for layer in range(2, 40):
        name = "attn_compressor_kv" if layer == 20 else "attn_norm"
        model.tensors[f"blk.{layer}.{name}.weight"] = np.ones(1, np.float32)
    config = json.loads(_core.gguf_config(model.set({".block_count": 40}).write(path)))
    assert config["candidate_source_layer_id"] == 20


@pytest.mark.parametrize(("layout", "added"), [(llama_cpp, 4), (ds4, 1)])
def test_a_file_has_the_built_in_prompts_and_sampling(path, layout, added):
    """ds4 gives added tokens the type of ordinary ones."""
    model = small(layout, vocab_size=texts.VOCAB_SIZE).add_vocabulary(tokenizer_pre="joyai-llm")
    tokens = [*model.keys["tokenizer.ggml.tokens"].value, texts.SYSTEM, "<think>", "</think>"]
    kinds = [3, 3, *[1] * (len(tokens) - 7), *[added] * 5]
    keys = {"ggml.tokens": tokens, "ggml.token_type": kinds, "chat_template": None}
    model.set({f"tokenizer.{key}": value for key, value in keys.items()}).write(path)
    reply = engines.load(path).chat([texts.user("the")], 3, ignore_eos=True, reasoning_effort=30)
    prompt = [tokens[token] for token in reply.prompt_token_ids]
    assert prompt[:2] + prompt[-4:] == [
        *(texts.BOS, texts.SYSTEM),
        *(texts.USER, "the", texts.ASSISTANT, "<think>"),
    ]
    assert "Effort:Ġ30Ġ" in "".join(prompt)
    assert len(reply.token_ids) == 3
    info = commands.json_of("info", path)
    assert info["architecture"]["model_type"] == "deepseek_v41"
    sampling = info["default_sampling"]
    assert (sampling["temperature"], sampling.get("top_p")) == (1, None)


@pytest.mark.parametrize("layout", [llama_cpp, ds4])
def test_dspark_is_in_another_file(path, layout):
    model = small(layout)
    assert "no DSpark that can run" in engines.refusal(
        engines.bare, model.write(path), draft_tokens=1
    )
    assert "holds only a drafter" in refusal(model.set({"general.architecture": "dflash"}), path)


@pytest.mark.parametrize(
    ("layout", "key", "named"),
    [
        (llama_cpp, "ple.layer_multipliers", "multipliers"),
        (llama_cpp, "ple.head_vocab_sizes", "primes"),
        (llama_cpp, "ple.head_offsets", "offsets"),
        (vcruz305, "engram.offsets", "offsets"),
        (ds4, "engram.multipliers", "multipliers"),
        (ds4, "engram.primes", "primes"),
    ],
)
def test_another_hash_is_refused(path, layout, key, named):
    """A double could not tell these multipliers apart."""
    model = small(layout)
    *others, last = model.keys[f"deepseek41.{key}"].value
    message = refusal(model.set({f".{key}": wide([*others, last + 1])}), path)
    assert f"engram_{named}" in message
    assert f"has {last} at index {len(others)}" in message


@pytest.mark.parametrize(
    ("layout", "key", "value"),
    [
        (llama_cpp, "ple.layers", [1]),
        (llama_cpp, "ple.layers", [1, 0]),
        (llama_cpp, "ple.ngram_size", 1),
        (llama_cpp, "ple.heads_per_ngram", 2**31 - 1),
        (llama_cpp, "ple.head_vocab_sizes", [53] * 100_000),
        (llama_cpp, "ple.head_offsets", None),
        (llama_cpp, "ple.layer_multipliers", wide([2**64 - 1] * 8)),
        (llama_cpp, "engram.token_map", [-1] * 96),
        (llama_cpp, "engram.token_map", list(range(70))),
        (llama_cpp, "engram.token_map", "none"),
        (llama_cpp, "engram.pad_token_id", 96),
        (llama_cpp, "attention.kv_source_layers", [0]),
        (llama_cpp, "attention.indexer.source_layers", [0, 1, 2]),
        (llama_cpp, "attention.indexer.candidate_source_layer", 2),
        (llama_cpp, "attention.indexer.candidate_block_size", None),
        (llama_cpp, "attention.compress_ratios", [1, 1]),
        (llama_cpp, "attention.compress_ratios", [2, 4]),
        (llama_cpp, "hash_layer_count", 1),
        (llama_cpp, "expert_gating_func", 2),
        (vcruz305, "engram.token_map", None),
        (vcruz305, "engram.layer_ids", None),
        (vcruz305, "engram.pad_id", 70),
        (ds4, "config", None),
        (ds4, "config", "[" * 1000),
        (ds4, "config", '{"text_config": {"rope_scaling": 1}}'),
        (ds4, "config", '{"text_config": {"num_hidden_layers": 1}}'),
        (ds4, "engram.encoding", 1),
    ],
    ids=lambda value: getattr(value, "__name__", repr(value)[:40]),
)
def test_a_key_that_cannot_be_honoured_is_named(path, layout, key, value):
    assert f"deepseek41.{key}" in refusal(small(layout).set({f".{key}": value}), path)


def test_the_config_of_ds4_cannot_pass_for_our_own_findings(path):
    model = small(ds4)
    expected = engines.load(model.write(path)).logits(TOKENS)
    config = json.loads(model.keys["deepseek41.config"].value)
    config["text_config"] |= {"gguf": 1, "text_config": {}, "quantization_config": []}
    model.set({".config": json.dumps(config)})
    assert np.array_equal(engines.load(model.write(path)).logits(TOKENS), expected)


@pytest.mark.parametrize(
    ("layout", "name", "change", "cause"),
    [
        (llama_cpp, JOINED, None, "has no tensor"),
        (llama_cpp, JOINED, lambda rows: rows[:-1], "at least 936 rows of 64"),
        (llama_cpp, JOINED, lambda rows: rows[:, 1:], "has the shape"),
        (llama_cpp, JOINED, np.int32, "of type I32"),
        (llama_cpp, "blk.1.engram_gate.weight", None, "has no tensor"),
        (vcruz305, "blk.1.engram_embd.weight", np.int8, "of type I8"),
        (ds4, "blk.1.engram_embd.weight", lambda rows: rows[:, :64], "rows of 66"),
    ],
)
def test_a_faulty_tensor_is_named(path, layout, name, change, cause):
    model = small(layout)
    values = model.tensors.pop(name)
    if change:
        model.tensors[name] = change(values)
    message = refusal(model, path)
    assert name in message
    assert cause in message


@pytest.mark.parametrize(
    "name", ["blk.0.engram_k", "blk.0.attn_compressor_ape", "output_hc_fn", "mtp.0.attn_norm"]
)
def test_a_tensor_that_would_go_unused_is_refused(path, name):
    model = small()
    model.tensors[f"{name}.weight"] = np.ones(4, np.float32)
    assert f"'{name}.weight', which is not supported" in refusal(model, path)


def test_a_joined_table_may_have_spare_rows(path):
    model = small()
    expected = engines.load(model.write(path)).logits(TOKENS)
    model.tensors[JOINED] = np.pad(model.tensors[JOINED], [(0, 9), (0, 0)], constant_values=np.nan)
    assert np.array_equal(engines.load(model.write(path)).logits(TOKENS), expected)


def test_a_download_that_ends_in_the_tables_of_ds4_is_refused(path):
    path.write_bytes(small(ds4).write(path).read_bytes()[:-100])
    assert "is truncated" in engines.refusal(engines.bare, path)


@pytest.mark.parametrize(
    ("layout", "keys", "named"),
    [
        (vcruz305, {".engram.head_count": None, ".engram.file": "e.gguf"}, "ISTA-DASLab's"),
        (vcruz305, {".engram.head_count": None, ".engram.n_heads": 2}, "a fork of llama.cpp"),
        (vcruz305, {".engram.head_count": None, "deepseek4.engram.layer_ids": [0]}, "an early"),
        (vcruz305, {".engram.head_count": None}, "an unknown layout"),
        (ds4, {".engram.encoding": "lloyd4_e5m3_32_r136"}, "encoded as 'lloyd4"),
    ],
)
def test_any_other_layout_is_named(path, layout, keys, named):
    message = refusal(small(layout).set(keys), path)
    assert named in message
    assert "use a file from llama.cpp's converter" in message
