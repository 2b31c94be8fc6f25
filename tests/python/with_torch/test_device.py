"""`device="torch:cpu"`, and "torch:cuda" where there is one."""

import os
import signal
import sys

import numpy as np
import pytest
import torch

import abyssal
import checkpoints
import commands
import engines
import gguf_files
import golden
import jobs
import servers
from abyssal._torch import backend, fp8
from abyssal._torch import device as opening
from tensors import damage_tensor
from variants import VARIANTS

SUM = [{"role": "user", "content": "What is 418 + 267?"}]
DEVICES = ["torch:cpu", *["torch:cuda"] * torch.cuda.is_available()]
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python")
TWO_RANKS = (*TORCHRUN, "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
# In exact mode, these differ from another variant only in what the host reads or works out.
ALIKE_ON_A_DEVICE = (
    *("kimi-k2", "kimi-k2.5", "deepseek-v3-fp8", "oblong-blocks-fp8", "deepseek-v4-fp4"),
    *("unequal-mscales", "absent-mscales", "one-mscale"),
)

every_device = pytest.mark.parametrize("device", DEVICES)


@every_device
def test_the_operation_suite_passes(device):
    results = commands.json_of("check", "--device", device)
    ran = {each["operation"] for each in results if each["kernels"].startswith("torch")}
    assert {
        "route",
        "attend with statistics",
        "experts fp8",
        "attend sparse q8",
        "select fp8",
    } < ran
    assert {"compress", "weigh_streams", "route_by_token", "clamped experts", "linear mxfp4"} < ran
    assert {"select_in_levels q8", "recall", "attend_windowed both ways"} < ran


@every_device
@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in ALIKE_ON_A_DEVICE])
def test_exact_mode_matches_transformers(checkpoint, name, device):
    expected = golden.load(name)
    llm = engines.exact(checkpoint(name), device=device, prefill_chunk=45)
    assert expected.errors(llm).max() < golden.EXACT
    [completion] = llm.generate([expected.tokens[:-4]], 4, ignore_eos=True)
    assert completion.token_ids == expected.tokens[-4:]


@every_device
@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3.2", "glm-5.2", "deepseek-v4"])
def test_drafts_match_their_reference(checkpoint, name, device):
    tokens, expected = golden.load_drafts(name)
    llm = engines.exact(checkpoint(name), device=device, draft_tokens=3)
    actual = np.stack([llm.draft_logits(tokens[:length]) for length in golden.DRAFTED_LENGTHS])
    assert golden.relative_errors(actual, expected).max() < golden.EXACT


@every_device
@pytest.mark.parametrize(("weights", "cache"), [("bf16", "auto"), ("q4", "fp8"), ("q8", "q8")])
def test_the_trained_model_answers_in_low_precision(device, weights, cache):
    llm = engines.load("demo", weights=weights, cache=cache, device=device)
    assert "The sum is 685" in llm.chat(SUM, temperature=0).text


@every_device
def test_gguf_types_are_refused_at_load_or_run(tmp_path, device):
    model = gguf_files.build("qwen2", **gguf_files.WIDE_GQA).quantize(gguf_files.mixed)
    path = model.write(tmp_path / "model.gguf")
    assert "weights=q8" in engines.refusal(engines.load, path, device=device)
    logits = engines.load(path, weights="q8", device=device).logits(range(9))
    assert golden.relative_errors(logits, engines.exact(path).logits(range(9))).max() < 0.05


@every_device
def test_a_latent_gguf_file_runs_with_its_transposed_copy_widened(tmp_path, device):
    model = gguf_files.build("deepseek-v3", **gguf_files.WIDE_MLA)
    path = model.quantize(lambda _: gguf_files.Type.Q8_0).write(tmp_path / "model.gguf")
    commands.output_of("convert", path, tmp_path / "converted")
    logits = engines.load(path, device=device).logits(range(40))
    assert golden.relative_errors(logits, engines.exact(path).logits(range(40))).max() < 0.05
    converted = engines.load(tmp_path / "converted", device=device)
    np.testing.assert_array_equal(converted.logits(range(40)), logits)


@every_device
def test_the_server_answers_with_drafts(device):
    with servers.serving("demo", "--device", device, "--draft-tokens", 2) as server:
        reply = server.openai().chat.completions.create(model="demo", messages=SUM, temperature=0)
    assert "The sum is 685" in reply.choices[0].message.content
    reply = engines.load("demo", device=device, draft_tokens=2).chat(SUM, temperature=0)
    assert reply.drafts[1].accepted > 5


def test_two_gloo_ranks_match_one(checkpoint):
    layouts = [
        *((name, "width") for name in ("deepseek-v3.2", "qwen2", "awkward-mla", "awkward-v4")),
        *((name, "expert") for name in ("deepseek-v2-lite", "awkward-mla", "deepseek-v4.1-dspark")),
    ]
    cases = {
        (name, split): (checkpoint(name), {"expert_split": split}, jobs.golden_calls(name))
        for name, split in layouts
    }
    options = jobs.EXACT | {"device": "torch:cpu", "warm_up": True, "max_sequences": 1}
    options |= {"row_buckets": [4, 32], "page_buckets": [1, 4]}
    results = jobs.results_of(TWO_RANKS, cases, ranks="torch", prefill_chunk=45, **options)
    for (name, _), (logits, [completion]) in results.items():
        tokens, positions, expected, _ = golden.load(name)
        assert golden.relative_errors(logits[positions], expected).max() < golden.EXACT
        assert completion.token_ids == tokens[-golden.GENERATED :]


GLOO_AT_EXIT = """
import atexit, pathlib, torch
def count():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print(sum("gloo" in name for name in names))
atexit.register(count)
from abyssal._runtime.options import make_options
from abyssal._torch.distributed import all_reduce
options = make_options(device="torch:cpu", ranks="torch")
all_reduce(torch.ones(1))
count()
"""


def test_no_thread_of_gloo_is_left_to_abort_the_exit(monkeypatch):
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in alone.items():
        monkeypatch.setenv(name, value)
    process = jobs.run([sys.executable, "-c", GLOO_AT_EXIT])
    assert process.returncode == 0, process.stderr
    running, at_exit = map(int, process.stdout.split())
    assert running > at_exit == 0


def test_a_command_joins_torchruns_ranks():
    line = commands.command_line("generate", "demo", "-p", SUM[0]["content"], "--temperature", 0)
    process = jobs.run([*TWO_RANKS, *line, "--device", "torch:cpu", "--weights", "q4"])
    assert (process.returncode, process.stdout.count("The sum is 685")) == (0, 1), process.stderr


def test_a_failed_request_harms_no_other(tmp_path):
    model = checkpoints.build("deepseek-v3")
    model.tensors["model.embed_tokens.weight"].data[95] = 0x7FC0  # NaN.
    llm = engines.exact(model.write(tmp_path), device="torch:cpu", max_context=128)
    [expected] = llm.generate([[5, 6, 7]], 6, ignore_eos=True)
    poisoned, sound = llm.stream([95] * 4), llm.stream([5, 6, 7], 6, ignore_eos=True)
    list(sound)
    assert "NaN" in engines.refusal(list, poisoned)
    assert sound.completion.token_ids == expected.token_ids
    for each in llm.generate([[5, 6, 7]] * 2, 6, ignore_eos=True):  # Over its stale records.
        assert each.token_ids == expected.token_ids


def test_a_failed_step_ends_its_requests_and_caches_nothing(monkeypatch):
    llm = engines.load("demo", device="torch:cpu", prefix_cache=True, prefill_chunk=70)
    prompt = list(range(20, 220))
    other = llm.stream(prompt)

    def fail(*_):
        raise RuntimeError("out of memory\nand much more")

    with monkeypatch.context() as patch:
        patch.setattr(backend.Backend, "experts", fail)
        assert engines.refusal(llm.generate, [[5]]).endswith("'experts': out of memory")
    assert "out of memory" in engines.refusal(list, other)
    assert llm.generate([prompt], 1)[0].cached_tokens == 0


def test_the_callers_pytorch_settings_change_nothing(checkpoint):
    backend._hadamard_matrix.cache_clear()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            exact = engines.exact(checkpoint("deepseek-v3.2"), device="torch:cpu")
            demo = engines.load("demo", device="torch:cpu")
        with torch.autocast("cpu"):
            assert golden.load("deepseek-v3.2").errors(exact).max() < golden.EXACT
        assert "The sum is 685" in demo.chat(SUM, temperature=0).text
    finally:
        torch.set_default_dtype(torch.float32)


def test_ctrl_c_inside_a_step_harms_no_request(monkeypatch, request):
    # A shell's background jobs start with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    llm = engines.load("demo", device="torch:cpu")
    stream = llm.stream(llm.apply_chat_template(SUM))
    with monkeypatch.context() as patch:
        rope = backend.Backend.rope

        def interrupted(*arguments):
            os.kill(os.getpid(), signal.SIGINT)
            rope(*arguments)

        patch.setattr(backend.Backend, "rope", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate([[5]])
    assert "The sum is 685" in "".join(stream)


@pytest.mark.parametrize(
    ("weights", "bits"), [("q4", 4.5), ("q8", 8.5), ("fp8", 8.25), ("bf16", 16)]
)
def test_weights_stay_compact(monkeypatch, weights, bits):
    sizes = []
    load = backend.Backend.load

    def measured(self, codes, scales, layout, precise):
        held = load(self, codes, scales, layout, precise)
        if layout[:4] == (weights, 1, 256, 128):
            sizes.append(held.codes.nbytes + (0 if held.scales is None else held.scales.nbytes))
        return held

    monkeypatch.setattr(backend.Backend, "load", measured)
    engines.load("demo", weights=weights, device="torch:cpu")
    assert set(sizes) == {256 * 128 * bits / 8}


def test_fp8_codes_are_pytorchs():
    codes = torch.arange(-128, 128, dtype=torch.int8)
    values = codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(fp8.decode(codes)[~values.isnan()], values[~values.isnan()])
    ladder = values[~values.isnan()].sort().values
    between = torch.cat([ladder.lerp(ladder.roll(1), share)[1:] for share in (0, 0.3, 0.5, 0.7)])
    assert torch.equal(fp8.encode(between), between.to(torch.float8_e4m3fn).view(torch.int8))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"device": "torch:hpu"}, "Gaudi software"),
        ({"device": "torch:npu"}, "torch-npu"),
        ({"device": "torch:abacus"}, "check the name"),
        ({"device": "torch:"}, "check the name"),
        ({"device": "torch:meta"}, "check the name"),
        ({"device": "torch:cpu", "experts": "cpu"}, "device=cuda"),
        ({"device": "torch:cpu", "ranks": "mpi"}, "torchrun"),
        ({"device": "torch:cpu", "ranks": "torch"}, "torchrun"),
    ],
)
def test_what_is_missing_is_named(options, advice):
    assert advice in engines.refusal(abyssal.LLM, **options)


def test_only_a_device_that_stays_broken_is_a_failure(monkeypatch):
    def fault(*_):
        raise RuntimeError("illegal address")

    engine = engines.bare("demo", device="torch:cpu")
    monkeypatch.setattr(backend.Backend, "rope", fault)
    assert "illegal address" in engines.refusal(engine.logits, [5])
    assert engine.failure == ""
    monkeypatch.setattr(backend.Backend, "synchronize", fault)
    assert "illegal address" in engines.refusal(engine.logits, [5])
    assert "the device has failed" in engine.failure


def test_a_converted_file_is_checked_on_its_way_to_the_device_and_then_not_needed(tmp_path):
    commands.output_of("convert", "demo", tmp_path / "m", "--weights", "q4")
    file = tmp_path / "m" / "model.abyssal"
    engine = engines.bare(file.parent, device="torch:cpu")
    expected = engine.logits([5, 6])
    name = damage_tensor(file, -1)
    assert repr(name) in engines.refusal(engines.load, file.parent, device="torch:cpu")
    assert engine.failure == ""
    np.testing.assert_array_equal(engine.logits([5, 6]), expected)


def test_a_missing_type_is_named(monkeypatch):
    convert = torch.Tensor.to

    def without_bf16(tensor, dtype):
        if dtype == torch.bfloat16:
            raise RuntimeError("not implemented")
        return convert(tensor, dtype)

    monkeypatch.setattr(torch.Tensor, "to", without_bf16)
    assert "lacks torch.bfloat16" in engines.refusal(abyssal.LLM, device="torch:cpu")


def test_a_new_device_is_held_to_the_reference(monkeypatch):
    monkeypatch.setattr(opening, "_TRUSTED", ())
    engines.load("demo", device="torch:cpu")
    monkeypatch.setattr(backend.Backend, "hadamard", lambda *_: None)
    assert "'hadamard' in their self-check" in engines.refusal(abyssal.LLM, device="torch:cpu")
