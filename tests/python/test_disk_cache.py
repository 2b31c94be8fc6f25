"""The prompt cache on disk, as users meet it. tests/cpp/disk_cache_test.cpp has its workings."""

import os
import random
import shutil
import subprocess
import sys
import time

import httpx
import pytest

import checkpoints
import commands
import engines
import gguf_files
import golden
import prompt_caches
import servers
from abyssal import _core
from abyssal._models.loading import DEMO_FOLDER
from abyssal._runtime.options import make_options

PROMPT = checkpoints.random_tokens(200)


def cached(model, cache, **options):
    return engines.load(model, disk_cache=cache, **options).generate([PROMPT], 1)[0].cached_tokens


@pytest.mark.parametrize("name", prompt_caches.PROMPT_TOKENS)
def test_the_first_format_still_restores(name, checkpoint, tmp_path):
    shutil.copytree(golden.FOLDER / "prompt-cache-v1", tmp_path / "abyssal-prompts").chmod(0o700)
    restored = prompt_caches.answer(name, checkpoint(name), tmp_path)
    computed = prompt_caches.answer(name, checkpoint(name), None)
    assert restored.cached_tokens == prompt_caches.PROMPT_TOKENS[name] - 2
    assert (restored.token_ids, restored.drafts) == (computed.token_ids, computed.drafts)
    errors = golden.relative_errors(*map(engines.logprob_table, (restored, computed)))
    assert errors.max() < golden.EXACT


def test_grouped_heads_from_a_gguf_file(tmp_path):
    gguf_files.build("qwen3").write(model := tmp_path / "model.gguf")

    def answer():
        llm = engines.load(model, disk_cache=tmp_path)
        return llm.generate([PROMPT], 4, ignore_eos=True, logprobs=5)[0]

    first, second = answer(), answer()
    assert (first.cached_tokens, second.cached_tokens) == (0, 192)
    assert first.logprobs == second.logprobs
    assert cached(model, tmp_path, weights="q8") == 0


@pytest.mark.parametrize("is_large", [False, True])
def test_other_weights_in_the_same_file_do_not_match(is_large, tmp_path):
    model = checkpoints.build("llama").write(tmp_path / "model")
    file = max(model.glob("*.safetensors"))
    last_weight = file.stat().st_size - 2
    if is_large:  # Such a file is not read to tell.
        os.truncate(file, 65 << 20)
    assert [cached(model, tmp_path), cached(model, tmp_path)] == [0, 192]

    before = file.stat()
    with file.open("r+b") as opened:
        [byte] = os.pread(opened.fileno(), 1, last_weight)
        os.pwrite(opened.fileno(), bytes([byte ^ 1]), last_weight)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [cached(model, tmp_path), cached(model, tmp_path)] == [0, 192]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"disk_cache": ""}, "disk_cache must be the path of a folder"),
        ({"disk_cache": True}, "disk_cache must be the path of a folder"),
        ({"disk_cache": f"{__file__}/inside"}, "for disk_cache: Not a directory"),
        ({"disk_cache": None, "disk_cache_size": "1G"}, "disk_cache_size needs disk_cache"),
        ({"disk_cache_size": 32}, "counted in bytes"),
        ({"disk_cache_size": "64KiB"}, "one page of this model takes"),
        ({"device": "cuda"}, "disk_cache needs device=cpu"),
    ],
)
def test_bad_options_are_refused(options, cause, checkpoint, tmp_path):
    options = {"disk_cache": tmp_path} | options
    assert cause in engines.refusal(engines.exact, checkpoint("deepseek-v4"), **options)


def test_several_ranks_are_refused(tmp_path):
    line = engines.refusal(
        _core.describe_for_ranks, DEMO_FOLDER, make_options(disk_cache=tmp_path), 2
    )
    assert "disk_cache is not supported with several ranks" in line


LEAKS_AND_FORKS = """
import ctypes, os, sys
import abyssal
llm = abyssal.LLM(sys.argv[1], threads=1, max_context=512, disk_cache=sys.argv[2])
ctypes.pythonapi.Py_IncRef(ctypes.py_object(llm))
if os.fork() == 0:
    llm.generate([[1] * 400, [2] * 400], 1)
    sys.exit()
assert os.wait()[1] == 0
llm.generate([eval(sys.argv[3])], 1)
"""


def test_an_exit_writes_everything_and_a_forked_child_nothing(checkpoint, tmp_path):
    model = checkpoint("llama")
    script = [sys.executable, "-c", LEAKS_AND_FORKS, model, tmp_path, str(PROMPT)]
    subprocess.run(script, check=True, capture_output=True, timeout=120)
    assert len([*tmp_path.glob("*/*.page")]) == 3
    assert cached(model, tmp_path) == 192


def test_a_key_keeps_its_prompts_wherever_it_stands_among_the_others(tmp_path):
    def cached_for(keys, users):
        flags = [part for key in keys for part in ("--api-key", key)]
        with servers.serving("demo", "--disk-cache", tmp_path, *flags) as server:
            for user in users:
                server.http.headers["authorization"] = f"Bearer {user}"
                usage = server.answer("/v1/completions", prompt=PROMPT, max_tokens=1)["usage"]
                yield usage["prompt_tokens_details"]["cached_tokens"]

    assert [*cached_for(("alice", "bob"), ["alice"])] == [0]
    assert [*cached_for(("bob", "alice"), ["bob", "alice"])] == [0, 192]


def test_a_server_that_was_killed_at_work_answers_as_before(tmp_path):
    def body(seed):
        prompt = checkpoints.random_tokens(200, seed)
        return {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 3}

    flags = ("demo", "--prefill-chunk", 64, "--disk-cache", tmp_path, "--disk-cache-size", "64M")
    line = commands.command_line("serve", "--port", 0, "--threads", 1, *flags)
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            url = process.stdout.readline().split()[-1].decode()
            with httpx.Client(base_url=url, timeout=servers.PATIENCE) as http:
                doomed = servers.Server(process, url, http)
                expected = [doomed.answer("/v1/completions", **body(seed)) for seed in range(3)]
                with doomed.send("/v1/completions", **body(3)):
                    time.sleep(random.Random(1).uniform(0, 0.05))
                    process.kill()
        finally:
            process.kill()

    with servers.serving(*flags) as server:
        actual = [server.answer("/v1/completions", **body(seed)) for seed in range(3)]
        assert [each["choices"] for each in actual] == [each["choices"] for each in expected]
        reused = sum(each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in actual)
        assert server.metric("disk_cache_restored_tokens_total") == reused > 0
