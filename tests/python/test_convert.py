"""Converted models: their logits, their version, and what an interruption leaves."""

import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import checkpoints
import engines
import golden
from abyssal import _core
from tensors import extents_of, flip_bit, read_container, write_container

FILE = "model.abyssal"
PARTIAL = "model.abyssal.partial"
TOKENS = checkpoints.random_tokens(70)

KILLED_HALFWAY = """
import os, pathlib, signal, sys
from abyssal import _core

def progress(done, total):
    if done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)

options = _core.Options()
options.weights = "q4"
_core.convert(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), options, progress)
"""


def convert(source, out, weights="q4", progress=None, threads=1):
    options = _core.Options()
    options.weights, options.threads = weights, threads
    _core.convert(source, out, options, progress)
    return out


def interrupt(source, out, weights="q4", fraction=0.5):
    def progress(done, total):
        if done >= fraction * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, out, weights, progress)


@pytest.fixture(scope="module")
def source(checkpoint):
    return checkpoint("deepseek-v3-fp8")


@pytest.fixture(scope="module")
def reference(source, tmp_path_factory):
    return convert(source, tmp_path_factory.mktemp("m") / "m")


@pytest.fixture
def out(tmp_path_factory):
    # Not `tmp_path`, which is named after the test and so could supply the words looked for.
    return tmp_path_factory.mktemp("m") / "m"


def assert_resumes(source, out, reference):
    """Returns the fraction at which the work went on."""
    assert not (out / FILE).exists()
    assert str(out) in engines.refusal(engines.load, out)
    fractions = []
    convert(source, out, progress=lambda done, total: fractions.append(done / total))
    assert (out / FILE).read_bytes() == (reference / FILE).read_bytes()
    assert not (out / PARTIAL).exists()
    return min(filter(None, fractions), default=1)


def assert_keeps_other_work(source, out):
    before = (out / PARTIAL).read_bytes()
    assert "another model or format" in engines.refusal(convert, source, out)
    assert (out / PARTIAL).read_bytes() == before


@pytest.mark.parametrize("weights", ["auto", "f32", "bf16", "fp8", "q8", "q4"])
@pytest.mark.parametrize(
    "name",
    [
        "deepseek-v2-lite",
        "glm-fp8",
        "kimi-k2.5",
        "llama-tied",
        "qwen2",
        "awkward-mla",
        "deepseek-v4-fp4",
    ],
)
def test_logits_equal_those_of_quantising_at_load(checkpoint, out, name, weights):
    converted = engines.load(convert(checkpoint(name), out, weights))
    direct = engines.load(checkpoint(name), weights=weights)
    assert np.array_equal(converted.logits(TOKENS), direct.logits(TOKENS))


def test_the_folder_stands_alone(tmp_path, out):
    source = checkpoints.build("deepseek-v2").write(tmp_path)
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        (source / name).write_text("{}")
    copied = {file.name: file.read_bytes() for file in source.glob("*.json")}
    del copied["model.safetensors.index.json"]

    convert(source, out)

    assert {file.name for file in out.iterdir()} == {FILE, *copied}
    assert {name: (out / name).read_bytes() for name in copied} == copied
    assert read_container(out / FILE)[0]["__metadata__"]["format_version"] == "2"


def test_the_file_does_not_depend_on_threads_or_instruction_set(source, reference, out, isa):
    convert(source, out, threads=3)
    assert (out / FILE).read_bytes() == (reference / FILE).read_bytes(), isa


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.99])
def test_an_interrupted_conversion_resumes(source, reference, out, fraction):
    interrupt(source, out, fraction=fraction)
    assert_resumes(source, out, reference)


def test_a_killed_conversion_resumes(source, reference, out):
    process = subprocess.run([sys.executable, "-c", KILLED_HALFWAY, source, out], check=False)
    assert process.returncode == -signal.SIGKILL
    assert assert_resumes(source, out, reference) > 0.25


def test_resuming_skips_what_was_written(source, reference, out):
    interrupt(source, out, fraction=0.75)
    assert assert_resumes(source, out, reference) > 0.75


def test_resuming_writes_again_whatever_was_damaged(source, reference, out):
    interrupt(source, out, fraction=0.75)
    checksums, first, _, third, *_ = extents_of(reference / FILE).values()
    for offset in (20, checksums[0] + 8, checksums[1] - 100, first[0], third[1] - 1):
        flip_bit(out / PARTIAL, offset)
    assert_resumes(source, out, reference)


def test_work_in_another_format_is_not_resumed(source, out):
    interrupt(source, out, weights="q8")
    assert_keeps_other_work(source, out)


def test_work_from_other_weights_is_not_resumed(source, tmp_path, out):
    """A fine-tuned model has the same config, names and shapes as its base."""
    other = checkpoints.build("deepseek-v3-fp8")
    for tensor in other.tensors.values():
        tensor.data[:] = tensor.data[::-1].copy()
    interrupt(other.write(tmp_path), out)
    assert_keeps_other_work(source, out)


def test_full_disk(source, reference, out):
    room = (reference / FILE).stat().st_size // 2
    arguments = ["convert", source, out, "--weights", "q4"]
    assert FILE in engines.refusal_under_limit(resource.RLIMIT_FSIZE, room, *arguments)
    assert_resumes(source, out, reference)


def test_too_small_a_disk_is_noticed_before_any_work(out):
    if shutil.disk_usage(out.parent).free > 2.6e12:
        pytest.skip("this disk could hold DeepSeek-V3 in float32")
    message = engines.refusal(
        convert, _core.Shape("deepseek-v3"), out, "f32", lambda *_: pytest.fail("work began")
    )
    assert FILE in message
    assert "space" in message
    assert not any(file.stat().st_size for file in out.iterdir())


def test_a_checkpoint_is_not_converted_onto_itself(out):
    checkpoints.build("qwen2").write(out)
    before = {file: file.read_bytes() for file in out.iterdir()}
    assert str(out) in engines.refusal(convert, out, out)
    assert {file: file.read_bytes() for file in out.iterdir()} == before


def test_another_format_is_not_silently_ignored(reference):
    message = engines.refusal(engines.load, reference, weights="q8")
    assert "q8" in message
    assert "q4" in message


def test_a_truncated_file_is_refused(reference, out):
    shutil.copytree(reference, out)
    (out / FILE).write_bytes((reference / FILE).read_bytes()[:-1])
    assert FILE in engines.refusal(engines.load, out)


def test_a_config_that_contradicts_the_file_is_refused(reference, out):
    config = shutil.copytree(reference, out) / "config.json"
    config.write_text(config.read_text().replace('"vocab_size": 96', '"vocab_size": 960'))
    assert FILE in engines.refusal(engines.load, out)


def test_a_newer_format_is_refused(reference, out):
    header, payload = read_container(shutil.copytree(reference, out) / FILE)
    header["__metadata__"]["format_version"] = "3"
    write_container(out / FILE, header, payload)
    message = engines.refusal(engines.load, out)
    assert FILE in message
    assert "version" in message


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("version", [1, 2])
def test_files_of_earlier_releases_still_open(version):
    folder = golden.FOLDER / f"format-v{version}"
    expected = np.load(folder / "logits.npy")
    logits = engines.load(folder, cache="f32").logits(TOKENS[: len(expected)])
    # Other ways of rounding activations to 8 bits would move these logits by a few percent.
    # Reading a weight from the wrong place moves them by their own size.
    assert golden.relative_errors(logits, expected).max() < 0.1
