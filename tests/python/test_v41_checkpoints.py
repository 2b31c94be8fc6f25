"""DeepSeek V4.1's files: Engram's tables and classes, and what is refused."""

import json
import os
import re
import resource
import shutil
import subprocess

import numpy as np
import pytest

import checkpoints
import commands
import disk_models
import engines
import golden
import v41_files
from abyssal import _core
from abyssal._runtime.options import make_options
from engines import convert
from tensors import Tensor, encode, extents_of, write_container
from variants import V41_VARIANTS

TOKENS = checkpoints.random_tokens(70)
TABLE = "layers.1.engram.embed"
ON_DISK = {"memory": "1TiB"}  # Under any limit, the tables stay in their files.


@pytest.fixture
def folder(tmp_path_factory):
    # Not `tmp_path`, which is named after the test and so could supply the words looked for.
    return tmp_path_factory.mktemp("m") / "m"


@pytest.mark.parametrize("name", V41_VARIANTS)
def test_tables_give_the_same_bits_from_disk_from_ram_and_converted(checkpoint, folder, name):
    converted = convert(checkpoint(name), folder, weights="f32")
    (converted / "tokenizer.json").unlink()
    expected = engines.exact(checkpoint(name)).logits(TOKENS)
    for path, options in [(checkpoint(name), ON_DISK), (converted, ON_DISK), (converted, {})]:
        llm = engines.exact(path, **options)
        assert (llm._engine.info.memory.disk_tables > 0) == bool(options)
        assert np.array_equal(llm.logits(TOKENS), expected)


def test_a_table_larger_than_one_slab_is_converted_whole(folder):
    changes = {"engram_vocab_size": 20_000, "engram_num_embeddings": [490_000] * 2}
    source = checkpoints.build("deepseek-v4.1", engram_head_dim=1, **changes).write(folder)
    converted = convert(source, folder.with_name("converted"))
    assert np.array_equal(*(engines.load(path).logits(TOKENS) for path in (source, converted)))


def write_hollow_table(model, folder, rows):
    """One table of that many rows of 256, in a sparse file. Returns where they start."""
    del model.tensors[f"{TABLE}.weight"], model.tensors[f"{TABLE}.scale"]
    model.config |= {"engram_num_embeddings": [rows], "engram_vocab_size": rows // 24 - 1000}
    index = model.write(folder) / "model.safetensors.index.json"
    listed = json.loads(index.read_text())
    header = {
        f"{TABLE}.weight": {
            "dtype": "F8_E4M3",
            "shape": [rows, 256],
            "data_offsets": [0, rows * 256],
        },
        f"{TABLE}.scale": {
            "dtype": "F8_E8M0",
            "shape": [rows, 8],
            "data_offsets": [rows * 256, rows * 264],
        },
    }
    write_container(path := folder / "table.safetensors", header, b"")
    start = path.stat().st_size
    os.truncate(path, start + rows * 264)
    listed["weight_map"] |= dict.fromkeys(header, path.name)
    index.write_text(json.dumps(listed))
    return start


def test_a_row_near_the_end_of_a_table_of_the_published_size_is_the_one_read(folder):
    sizes = {"engram_layer_ids": [1], "engram_head_dim": 256, "engram_n_heads": 8}
    model, rows, position = checkpoints.build("deepseek-v4.1-fp4", **sizes), 24 * 16_001_000, 10
    start = write_hollow_table(model, folder, rows)
    before = engines.load(folder, **ON_DISK).logits(TOKENS[:20])

    bound = (2**63 - 1) // model.config["engram_compressed_vocab_size"] // 2
    draws = np.random.default_rng(10007).integers(0, bound, 4)
    mixed = 0
    for back, draw in enumerate(draws.tolist()):
        mixed ^= int(v41_files.token_classes(model)[TOKENS[position - back]]) * (2 * draw + 1)
    divisors = np.arange(2, 4001)
    primes = [n for n in range(16_000_000, 16_000_464) if (n % divisors).all()]
    row = sum(primes[:23]) + mixed % primes[23]
    with (folder / "table.safetensors").open("r+b") as file:
        os.pwrite(file.fileno(), b"\x38" * 256, start + row * 256)
        os.pwrite(file.fileno(), b"\x7f" * 8, start + rows * 256 + row * 8)
    after = engines.load(folder, **ON_DISK).logits(TOKENS[:20])
    assert (after != before).any(axis=1).argmax() == position


def test_tables_take_no_address_space_where_that_is_limited(checkpoint, folder):
    """The file is made longer than the limit, as its tables would."""
    os.truncate(convert(checkpoint("deepseek-v4.1"), folder) / "model.abyssal", 8 << 30)
    arguments = ("generate", folder, "--token-ids", 5, "-n", 1, "--threads", 1, "-c", 256)
    subprocess.run(
        commands.command_line(*arguments),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30)),
        stdin=subprocess.DEVNULL,
        check=True,
    )


def test_the_first_converted_tables_still_open():
    folder = golden.FOLDER / "format-v2-engram"
    expected = np.load(folder / "logits.npy")
    llm = engines.load(folder, cache="f32", draft_tokens=1, **ON_DISK)
    # As for the other frozen files, there is room for another rounding of activations.
    assert golden.relative_errors(llm.logits(TOKENS[: len(expected)]), expected).max() < 0.1


def test_long_steps_with_experts_on_disk_change_no_bit(folder):
    """Selections and mixes then outlive their chunk's turn. DSpark has fewer experts."""
    path = disk_models.write_safetensors(folder, "deepseek-v4.1-fp4", 80)
    options = {"draft_tokens": 2}
    streamed = engines.load(path, **disk_models.with_a_third(path, **options))
    info = streamed._engine.info
    assert info.memory.disk_weights > 0
    assert info.step_tokens > info.prefill_chunk
    outputs = disk_models.outputs_of(streamed)
    held = disk_models.outputs_of(engines.load(path, **disk_models.OPTIONS | options))
    for actual, expected in zip(outputs, held, strict=True):
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("chunk", [70, 1])
def test_fp8_in_blocks_of_32_loses_no_precision(tmp_path, chunk):
    """With FP8 experts, since FP4 ones round their inputs."""
    scheme = V41_VARIANTS["deepseek-v4.1-fp4"].config["quantization_config"]
    model = checkpoints.build(
        "deepseek-v4.1-fp4", quantization_config=scheme | {"expert_dtype": "fp8"}
    )
    expected = engines.exact(model.dequantized().write(tmp_path / "floats")).logits(TOKENS)
    llm = engines.load(model.write(tmp_path / "fp8"), cache="f32", prefill_chunk=chunk)
    assert llm._engine.info.weights == "fp8"
    assert golden.relative_errors(llm.logits(TOKENS), expected).max() < golden.EXACT


@pytest.mark.parametrize("options", [ON_DISK, {}])
@pytest.mark.parametrize(("part", "nan"), [("weight", 127), ("scale", 255)])
def test_a_nan_in_a_table_is_named(folder, options, part, nan):
    model = checkpoints.build("deepseek-v4.1-fp4")
    model.tensors[f"{TABLE}.{part}"].data[:, -1] = nan
    llm = engines.load(model.write(folder), **options)
    assert f"'{TABLE}.weight' holds NaN" in engines.refusal(llm.logits, TOKENS)


@pytest.mark.parametrize("options", [ON_DISK, {}])
def test_a_damaged_row_of_a_converted_table_is_named(checkpoint, folder, options):
    file = convert(checkpoint("deepseek-v4.1"), folder) / "model.abyssal"
    begin, _ = extents_of(file)["layers.1.engram.table"]
    data = np.fromfile(file, np.uint8)
    row_bytes, first_prime = 8 * 2 + 4, 53
    data[begin : begin + first_prime * row_bytes : row_bytes] ^= 1
    data.tofile(file)
    message = engines.refusal(engines.load(folder, **options).logits, TOKENS)
    assert re.search(r"row \d+ of tensor 'layers.1.engram.table' .* is damaged", message)


def test_a_table_that_changes_under_the_engine_is_not_used(checkpoint, folder):
    shutil.copytree(checkpoint("deepseek-v4.1"), folder)
    llm = engines.load(folder, **ON_DISK)
    llm.logits(TOKENS)
    for shard in folder.glob("*.safetensors"):
        os.utime(shard, (0, 0))
    assert "was changed while it was in use" in engines.refusal(llm.logits, TOKENS)


@pytest.mark.parametrize(
    ("name", "dtype", "cause"),
    [(f"{TABLE}.scale", "F32", "must be F8_E8M0"), (f"{TABLE}.weight", "I8", "unsupported type")],
)
def test_a_type_that_would_be_misread_is_refused(folder, name, dtype, cause):
    model = checkpoints.build("deepseek-v4.1-fp4")
    model.tensors[name] = encode(np.ones(model.tensors[name].data.shape), dtype)
    message = engines.refusal(engines.load, model.write(folder))
    assert name in message
    assert cause in message


def test_a_short_table_is_refused(folder):
    model = checkpoints.build("deepseek-v4.1")
    table = model.tensors[f"{TABLE}.weight"]
    model.tensors[f"{TABLE}.weight"] = Tensor(table.dtype, table.data[:-1])
    assert f"{TABLE}.weight" in engines.refusal(engines.load, model.write(folder))


def test_the_classes_need_the_models_own_tokenizer(checkpoint, folder):
    shutil.copytree(checkpoint("deepseek-v4.1"), folder)
    other = v41_files.tokenizer(checkpoints.build("awkward-v4.1"))
    (folder / "tokenizer.json").write_text(json.dumps(other))
    assert "in 61 classes, but Engram was trained on" in engines.refusal(engines.load, folder)
    (folder / "tokenizer.json").write_text("{")
    assert "tokenizer.json" in engines.refusal(engines.load, folder)
    (folder / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in engines.refusal(engines.load, folder)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("compress_ratios", [0, 0, 4, 4, 4, 1, 1, 1, 1, 1], "from 0 to 2"),
        ("compress_ratios", [0, 0, 2], "an entry for every layer"),
        ("kv_source_layer_ids", [2, 4], "layer 5 has no source of entries"),
        ("kv_source_layer_ids", [4, 2, 5], "rising"),
        ("index_source_layer_ids", [2, 5, 7], "layer 4 makes entries"),
        ("index_source_layer_ids", [1, 2, 4, 5], "layer 1 has no entries"),
        ("candidate_source_layer_id", 6, "layer 6 selects nothing"),
        ("candidate_source_layer_id", 4, "layer 5 makes other entries"),
        ("candidate_topk_blocks", 2, "from 3"),
        ("engram_num_embeddings", [2585, 5668], "needs 2586 rows"),
        ("engram_num_embeddings", [2586], "an entry for every table"),
        ("engram_vocab_size", 2**31 - 1, "from 2 to"),
        ("engram_pad_token_id", 96, "from 0 to 95"),
        ("gate_temp", 2, "1"),
    ],
)
def test_a_config_that_contradicts_itself_is_refused(folder, key, value, cause):
    folder.mkdir()
    config = v41_files.nested(V41_VARIANTS["deepseek-v4.1"].config | {key: value})
    (folder / "config.json").write_text(json.dumps(config))
    message = engines.refusal(_core.describe, folder, make_options())
    assert f"text_config.{key}" in message
    assert cause in message
