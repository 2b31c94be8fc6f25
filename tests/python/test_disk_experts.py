"""Models that are larger than `memory`. tests/cpp/disk_experts_test.cpp has the finer points."""

import json
import multiprocessing
import os
import re
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import abyssal
import commands
import disk_models
import engines
import gguf_files
import servers
import tensors
from abyssal import _core
from abyssal._runtime.options import make_options
from disk_models import OPTIONS, TOKENS, outputs_of, run_from_disk, write_gguf, write_safetensors


def in_parts(folder):
    return gguf_files.cut_into_parts(disk_models.write_v32_gguf(folder), 3)[0]


def converted(folder):
    source = write_safetensors(folder / "source", "deepseek-v4-fp4", 192)
    commands.output_of("convert", source, folder / "converted")
    return folder / "converted"


KINDS = {
    "V3.2, GGUF in parts": in_parts,
    "V3.2, FP8": lambda folder: write_safetensors(folder, "deepseek-v3.2-fp8", 256),
    "V4, GGUF": lambda folder: write_gguf(folder, "deepseek-v4", 256, gguf_files.low_bit_v4),
    "V4, FP4": lambda folder: write_safetensors(folder, "deepseek-v4-fp4", 192),
    "V4, converted": converted,
    "Kimi, INT4": lambda folder: write_safetensors(folder, "kimi-k2.5", 256),
    "GLM, BF16 rounded to q8": lambda folder: write_safetensors(folder, "glm-5.2", 96),
}


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = disk_models.write_v32_gguf(tmp_path_factory.mktemp("large"))
    yield path
    path.unlink()


@pytest.mark.parametrize("kind", KINDS)
def test_a_third_of_the_experts_gives_the_same_bits_within_the_limit(scratch, kind):
    path = KINDS[kind](scratch)
    options = {"weights": "q8"} if "rounded" in kind else {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        actual, share, spare = other.submit(run_from_disk, path, options).result()
    assert 0.1 < share < 0.4
    assert spare > 0
    for own, expected in zip(
        actual, outputs_of(abyssal.LLM(path, **OPTIONS | options)), strict=True
    ):
        np.testing.assert_array_equal(own, expected)


def memory_flags(path, *command):
    """For a command that needs as much for itself as `info` does."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    interpreter = commands.json_of("info", path, *flags)["memory"]["interpreter"]
    return [*command, path, *flags, "--memory", interpreter + disk_models.room_for_a_third(path)]


def test_one_line_says_so_and_info_predicts_it(model):
    prompt = ("--token-ids", "5,6,7", "-n", 4, "--temperature", 0, "--json")
    result = commands.run(*memory_flags(model, "generate"), *prompt)
    [line] = result.stderr.splitlines()
    assert "of routed experts are read from disk as needed" in line
    assert " tokens/s, at " in line
    resident = commands.json_of("generate", model, *prompt[:-1])
    assert json.loads(result.stdout)["token_ids"] == resident["token_ids"]

    report = commands.json_of(*memory_flags(model, "info"))
    assert report["fits"]
    assert report["disk"]["is_measured"]
    assert report["disk"]["tokens_per_second"] > 0
    assert 0 < report["memory"]["expert_cache"] < report["memory"]["disk_weights"] / 2
    assert "read from disk as needed" in commands.output_of(*memory_flags(model, "info"))


def test_bench_reports_hits_bytes_and_waiting(model):
    for result in commands.json_of(*memory_flags(model, "bench"), "-p", 64, "-n", 16, "-r", 1):
        disk = result["disk"]
        assert 0 < disk["hit_rate"] < 1
        assert 0 < disk["missed_bytes_per_token"] < 1.1 * disk["bytes_per_token"]
        assert 0 <= disk["waiting_share"] < 1


def test_a_model_whose_other_weights_do_not_fit_is_refused_with_what_it_needs(model):
    message = commands.refusal_of("generate", model, "--token-ids", 1, "--memory", "10MiB")
    assert "even with its routed experts on disk, the model needs" in message
    [enough] = re.findall(r"under memory=10.0 MiB, which would have to be (\d+MiB)", message)
    result = commands.run("generate", model, "--token-ids", 1, "-n", 1, "--memory", enough)
    assert result.returncode == 0, result.stderr


def test_logits_count_against_the_limit():
    llm = engines.load("demo", memory=engines.resident_bytes() + (100 << 20))
    ballast = np.ones(110 << 20, np.uint8)
    assert "more memory than is available" in engines.refusal(llm.logits, [1, 2])
    del ballast
    assert len(llm.logits([1, 2])) == 2


@pytest.mark.parametrize(
    ("name", "gibibytes"),
    [("DeepSeek-V3.2", 20), ("DeepSeek-V4-Flash", 12), ("DeepSeek-V4-Flash", 20)],
)
def test_published_models_share_memory_between_experts_and_context(published_data, name, gibibytes):
    config = published_data / "configs" / f"deepseek-ai--{name}.json"
    limit = engines.resident_bytes() + (gibibytes << 30)
    plan = _core.describe(config, make_options(weights="q4", memory=limit))
    memory = plan.memory
    room = memory.available - memory.weights
    assert plan.fits == (memory.total <= memory.available)
    assert memory.available < gibibytes << 30
    assert memory.disk_weights > 100 << 30
    assert not plan.disk.is_measured
    if room > 4 << 30:  # The machine may have less than the limit.
        assert memory.expert_cache > room / 3
        assert plan.max_context >= 8192
        assert plan.step_tokens >= 1024


@pytest.mark.parametrize(
    ("typed", "count"),
    [
        ("48GiB", 48 << 30),
        ("48g", 48 << 30),
        (" 48 Gi ", 48 << 30),
        ("48GB", 48 * 10**9),
        ("1.5TiB", 3 << 39),
        ("5000000", 5_000_000),
        (48e9, 48 * 10**9),
        (np.int64(1 << 40), 1 << 40),
    ],
)
def test_sizes_are_read_as_people_type_them(typed, count):
    assert make_options(memory=typed).memory == count


@pytest.mark.parametrize(
    "typed", ["", "lots", "-1GiB", "1,5GiB", "48%", "9" * 19 + "T", True, 48, 0.5]
)
def test_a_size_that_makes_no_sense_is_refused(typed):
    assert "such as 48GiB" in engines.refusal(abyssal.LLM, memory=typed)


def overwrite(path):
    times = path.stat()
    tensors.flip_bit(path, times.st_size // 2)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("damage", [overwrite, lambda path: os.truncate(path, 1 << 20)])
def test_a_file_that_changes_fails_requests_by_name(model, scratch, damage):
    path = shutil.copyfile(model, scratch / "copy.gguf")
    llm = abyssal.LLM(path, **disk_models.with_a_third(path))
    assert llm._engine.info.memory.disk_weights > 0
    llm.generate([TOKENS[:5]], 2)
    damage(path)
    for _ in range(2):
        assert "copy.gguf' was " in engines.refusal(llm.generate, [TOKENS], 2)


def test_a_file_that_is_renamed_over_stays_in_use(model, scratch):
    path = shutil.copyfile(model, scratch / "copy.gguf")
    llm = abyssal.LLM(path, **disk_models.with_a_third(path))
    (scratch / "new").write_bytes(bytes(1000))
    (scratch / "new").rename(path)
    np.testing.assert_array_equal(llm.logits(TOKENS), abyssal.LLM(model, **OPTIONS).logits(TOKENS))


def test_the_server_counts_reads_and_outlives_a_bad_expert(scratch):
    folder = disk_models.write_spoiled(scratch, 192)
    *flags, memory = memory_flags(folder)
    with servers.serving(*flags, memory + (30 << 20), logs="experts") as server:
        request = {"max_tokens": 1, "temperature": 0}
        message = server.refusal("/v1/completions", 500, prompt=[4, 5, 6], **request)
        assert "layers.0.ffn.experts.191.w1.scale" in message
        assert server.http.get("/health").status_code == 200
        for _ in range(2):
            server.answer("/v1/completions", prompt=[4, 6, 7], **request)
        assert server.metric("expert_uses_total", result="hit") > 0
        assert server.metric("expert_uses_total", result="miss") > 0
        assert server.metric("expert_read_bytes_total") > 100_000
        assert server.metric("expert_wait_seconds_total") >= 0
