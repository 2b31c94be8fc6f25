"""`device="cuda"`, on a GPU or on the stand-in. `make test-cuda` runs these."""

import os
import re
import subprocess

import numpy as np
import pytest

import abyssal
import checkpoints
import commands
import disk_models
import engines
import gguf_files
import golden
import jobs
import servers
from abyssal import _core
from variants import DSPARK_VARIANTS, VARIANTS

SUM = "What is 418 + 267?"
FAMILIES = (
    "deepseek-v2-lite",
    "deepseek-v2",
    "deepseek-v3",
    "moonlight",
    "kimi-k2",
    "kimi-k2.5",
    "glm",
    "glm-5",
    "glm-5.2",
    "deepseek-v3.2",
    "deepseek-v4.1",
    "deepseek-v4",
)
# The experts on the GPU, whether the prompt streams others, and whether decode is replayed.
PLACEMENTS = [
    ("all", False, False),
    ("all", False, True),
    ("none", False, False),
    ("none", True, True),
    ("some", False, True),
    ("some", True, False),
]


@pytest.mark.parametrize(
    "name", [name for name in VARIANTS if name not in (*DSPARK_VARIANTS, *FAMILIES)]
)
def test_exact_mode_matches_transformers(checkpoint, name):
    """The last chunks are absorbed, and the others expanded."""
    llm = engines.exact(checkpoint(name), device="cuda", prefill_chunk=45)
    assert golden.load(name).errors(llm).max() < golden.EXACT


@pytest.mark.parametrize(("on_gpu", "streams", "graphs"), PLACEMENTS)
@pytest.mark.parametrize("name", FAMILIES)
def test_golden_logits_hold_wherever_the_experts_are(checkpoint, name, on_gpu, streams, graphs):
    options = {"device": "cuda", "prefill_chunk": 45, "draft_tokens": 0, "graphs": graphs}
    if on_gpu != "all":
        options |= {"experts": "cpu", "stream_rows": 9 * streams}
    if on_gpu == "some":
        in_ram = engines.exact(checkpoint(name), **options)._engine.info.memory.host_weights
        options["hot_experts"] = in_ram // 3
    llm, expected = engines.exact(checkpoint(name), **options), golden.load(name)
    prompt, vocabulary = expected.tokens[: -golden.GENERATED], expected.logits.shape[1]
    [reply] = llm.generate([prompt], golden.GENERATED, ignore_eos=True, logprobs=vocabulary)

    # Log-probabilities are logits less a constant for each row.
    wanted = expected.logits[-golden.GENERATED - 1 : -1]
    actual = engines.logprob_table(reply)
    actual += (wanted - actual).mean(-1, keepdims=True)
    assert golden.relative_errors(actual, wanted).max() < golden.EXACT
    shares = llm._engine._engine.expert_shares
    assert (shares.hot_choices > 0, shares.cpu_choices > 0) == (on_gpu == "some", on_gpu != "all")
    assert (shares.streamed_choices > 0) == streams


@pytest.mark.parametrize(
    ("name", "experts"),
    [
        ("deepseek-v3.2-fp8", "cpu"),
        ("glm-5.2", "gpu"),
        ("deepseek-v4", "cpu"),
        ("deepseek-v4.1-dspark", "gpu"),
    ],
)
def test_replayed_steps_with_drafts_repeat_transformers(checkpoint, name, experts):
    tokens = golden.load(name).tokens
    llm = engines.exact(checkpoint(name), device="cuda", experts=experts, draft_tokens=2)
    [completion] = llm.generate([tokens[: -golden.GENERATED]], golden.GENERATED, ignore_eos=True)
    assert completion.token_ids == tokens[-golden.GENERATED :]


def test_v4s_steps_follow_the_cpus_eagerly_and_replayed(tmp_path):
    """Three rows are padded to four, while groups of 4 and 128 and a page end."""
    few = {"num_hidden_layers": 2, "compress_ratios": [128, 4, 0], "hc_sinkhorn_iters": 2}
    model = checkpoints.build("deepseek-v4", num_hash_layers=1, **few)
    folder, tokens = model.write(tmp_path), golden.load("deepseek-v4").tokens

    def logprobs_of(**options):
        llm = engines.exact(folder, draft_tokens=0, prefill_chunk=100, **options)
        prompts = [tokens[:252], tokens[:2], [7]]
        replies = llm.generate(prompts, 9, ignore_eos=True, logprobs=model.config["vocab_size"])
        return np.concatenate([engines.logprob_table(reply) for reply in replies])

    expected = logprobs_of()
    for graphs in (False, True):
        actual = logprobs_of(device="cuda", graphs=graphs)
        assert golden.relative_errors(actual, expected).max() < golden.EXACT


def test_a_low_bit_v4_file_generates_with_no_other_flag(tmp_path):
    model = gguf_files.build("deepseek-v4", **gguf_files.WIDE_V4).quantize(gguf_files.low_bit_v4)
    path = model.write(tmp_path / "model.gguf")
    gpu, cpu = abyssal.LLM(path, device="cuda"), engines.load(path)
    errors = golden.relative_errors(gpu.logits(range(9)), cpu.logits(range(9)))
    assert errors.max() < 0.05
    assert len(gpu.generate([range(5)], 4, ignore_eos=True)[0].token_ids) == 4


@pytest.mark.parametrize("name", ["deepseek-v3.2", "glm-5.2"])
def test_drafts_match_their_reference(checkpoint, name):
    tokens, expected = golden.load_drafts(name)
    llm = engines.exact(checkpoint(name), device="cuda", draft_tokens=3)
    actual = np.stack([llm.draft_logits(tokens[:length]) for length in golden.DRAFTED_LENGTHS])
    assert golden.relative_errors(actual, expected).max() < golden.EXACT


@pytest.mark.parametrize("name", DSPARK_VARIANTS)
def test_dsparks_blocks_match_their_reference(checkpoint, name):
    llm, tokens = engines.exact(checkpoint(name), device="cuda"), golden.load(name).tokens
    lengths = golden.DSPARK_LENGTHS[:3]
    actual = np.array([llm.draft_logits(tokens[:length]) for length in lengths])
    expected = golden.load_blocks(name)[1][: len(lengths)]
    assert golden.relative_errors(actual, expected).max() < golden.EXACT


@pytest.mark.parametrize(("weights", "cache"), [("auto", "auto"), ("q4", "fp8"), ("q8", "q8")])
def test_the_trained_model_answers_in_low_precision(weights, cache):
    llm = abyssal.LLM("demo", weights, cache, "cuda", draft_tokens=2, max_context=512)
    assert "The sum is 685" in llm.chat([{"role": "user", "content": SUM}]).text


def test_a_dense_gguf_file_runs_in_its_own_types(tmp_path):
    model = gguf_files.build("qwen2", **gguf_files.WIDE_GQA).quantize(gguf_files.mixed)
    path = model.write(tmp_path / "model.gguf")
    # The two round attention's operands differently, which would hide the products.
    gpu, cpu = (engines.load(path, device=each, cache="f32") for each in ("cuda", "cpu"))
    assert gpu._engine.info.memory.weights == cpu._engine.info.memory.weights
    assert golden.relative_errors(gpu.logits(range(9)), cpu.logits(range(9))).max() < 0.05


def test_a_dynamic_two_bit_mix_generates_with_no_other_flag(tmp_path):
    """The types of UD-Q2_K_XL, with codebooks among the experts as in the smaller mixes."""
    kinds = gguf_files.Type
    by_name = {
        "gate_exps": kinds.Q2_K,
        "up_exps": kinds.IQ2_XXS,
        "down_exps": kinds.Q3_K,
        "attn_k_b": kinds.Q8_0,
        "attn_v_b": kinds.Q8_0,
        "kv_a": kinds.Q6_K,
        "down_shexp": kinds.Q5_K,
    }
    model = gguf_files.build("deepseek-v3", **gguf_files.WIDE_MLA)
    model.quantize(lambda name: next((by_name[key] for key in by_name if key in name), kinds.Q4_K))
    path = model.write(tmp_path / "model.gguf")
    expected, on_cpu = engines.exact(path).logits(range(9)), engines.load(path)._engine.info.memory
    for experts in ("auto", "cpu"):
        llm = abyssal.LLM(path, device="cuda", experts=experts)
        assert len(llm.generate([[5]], 3, ignore_eos=True)[0].token_ids) == 3
        memory = llm._engine.info.memory
        assert memory.weights + memory.host_weights == on_cpu.weights
        assert (memory.host_weights == 0) == (experts == "auto")
        assert golden.relative_errors(llm.logits(range(9)), expected).max() < 0.05


def test_experts_on_disk_give_the_bits_of_those_in_ram(tmp_path):
    """A long step, replayed decode steps, and then a file that fails under the driver's thread."""
    path = disk_models.write_v32_gguf(tmp_path)
    options = disk_models.OPTIONS | {"device": "cuda", "prefill_chunk": 8, "draft_tokens": 0}
    options |= {"experts": "cpu", "stream_rows": 0}

    def logprobs_of(llm):
        [completion] = llm.generate([disk_models.TOKENS[:20]], 4, ignore_eos=True, logprobs=96)
        return engines.logprob_table(completion)

    expected = logprobs_of(abyssal.LLM(path, **options))
    llm = abyssal.LLM(path, memory=engines.resident_bytes() + (85 << 20), **options)
    assert llm._engine.info.memory.disk_weights > 0
    np.testing.assert_array_equal(logprobs_of(llm), expected)
    os.truncate(path, 0)
    assert "model.gguf' was truncated" in engines.refusal(llm.generate, [range(40, 80)], 1)


def test_the_server_answers_with_experts_in_ram():
    flags = ("--device", "cuda", "--experts", "cpu", "--max-context", 512)
    flags += ("--hot-experts", "200KiB", "--stream-rows", 3)
    with servers.serving("demo", *flags) as server:
        reply = server.openai().chat.completions.create(
            model="demo", messages=[{"role": "user", "content": SUM}], temperature=0
        )
        for run in ("hot", "streamed", "cpu"):
            assert server.metric("expert_choices_total", run=run) > 0
    assert "The sum is 685" in reply.choices[0].message.content


@pytest.mark.skipif(not _core.has_mpi(), reason="this build has no MPI")
def test_two_gpus_repeat_transformers(checkpoint):
    if os.environ["ABYSSAL_TEST_GPU"] == "real":
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=True).stdout
        if len(listed.splitlines()) < 2:
            pytest.skip("NCCL needs a GPU for each rank")
    drafting = {"draft_tokens": 2, "expert_split": "expert"}
    in_ram = {"experts": "cpu", "hot_experts": 200_000, "stream_rows": 12}
    cases = {
        (name, index): (checkpoint(name), jobs.EXACT | options, jobs.golden_calls(name))
        for index, (name, options) in enumerate(
            [("deepseek-v3.2", drafting), ("glm-5.2", drafting | in_ram), ("qwen2", {})]
        )
    }
    results = jobs.results_of(jobs.mpirun(2), cases, ranks="mpi", device="cuda")
    for (name, _), (logits, [completion]) in results.items():
        expected = golden.load(name)
        errors = golden.relative_errors(logits[expected.positions], expected.logits)
        assert errors.max() < golden.EXACT
        assert completion.token_ids == expected.tokens[-golden.GENERATED :]


def test_info_shows_where_the_experts_are():
    flags = ("info", "--shape", "deepseek-v3", "--weights", "q4", "--device", "cuda")
    memory = commands.json_of(*flags, "--experts", "cpu")["memory"]
    assert memory["weights"] < 11 << 30 < 340 << 30 < memory["host_weights"]
    assert "58 layers in RAM" in commands.output_of(*flags, "--experts", "cpu")
    assert not commands.json_of(*flags, "--experts", "gpu")["fits"]
    flags = ("info", "demo", "--device", "cuda", "--experts", "cpu", "--hot-experts", "200KiB")
    assert re.search(
        r"Hot experts +200\S* KiB on the GPU.*send their", commands.output_of(*flags), re.S
    )


def test_bench_times_and_profiles_the_device():
    flags = ("-p", 9, "-n", 2, "-r", 1, "--profile")
    for result in commands.json_of("bench", "demo", "--device", "cuda", *flags):
        assert result["tokens_per_second"] > 0
        assert any(each["operation"].startswith("attend") for each in result["profile"])


def test_a_gpu_that_is_not_there_is_named():
    assert "cuda:63" in commands.refusal_of("generate", "demo", "-p", SUM, "--device", "cuda:63")
