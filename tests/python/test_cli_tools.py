"""The commands info, convert, eval, bench and check."""

import io
import math
import re
import shutil
import sys

import numpy as np
import pytest

import abyssal
import checkpoints
import texts
from abyssal import _core, _progress
from abyssal._cli.main import main
from abyssal._runtime.options import make_options
from commands import json_of, output_of, refusal_of

TEXT = "the thin thing\nis in the café\n" * 4


@pytest.fixture(scope="module")
def converted(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "q4"
    assert "q4 weights" in output_of("convert", folder, out, "--weights", "q4")
    return out


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT)
    return path


def test_info_needs_only_the_config(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    info = json_of("info", tmp_path, "--weights", "q8", "--cache", "bf16", "--max-context", 256)
    memory = info["memory"]
    assert (info["architecture"]["model_type"], info["fits"]) == ("deepseek_v3", True)
    assert info["weight_formats"]["q8"]["bytes"] == memory["weights"]
    assert info["cache_formats"]["bf16"]["bytes_per_token"] == memory["cache_per_token"]
    assert memory["peak"] == memory["total"] + memory["interpreter"] > memory["total"]


def test_info_describes_a_shape_in_words():
    printed = output_of("info", "--shape", "deepseek-v2-lite", "--layers", 8, "--weights", "q4")
    assert re.match(r"Runs here +yes, .*\nSpeed +up to about [\d.]+ tokens/s", printed)
    for fact in ("8 layers", "MLA, 16 heads", "6 of 64", "Peak memory", "q4", "32768 tokens"):
        assert fact in printed


def verdict_of(*arguments):
    lines = output_of("info", *arguments).partition("\n\n")[0].splitlines()
    return dict(re.split("  +", line) for line in lines)


def test_info_says_first_whether_it_runs_and_what_would():
    shape = ("--shape", "deepseek-v2-lite", "--layers", 1, "--max-context", 256)
    verdict = verdict_of(*shape, "--memory", "900MiB")
    assert verdict["Runs here"].startswith("no: ")
    assert verdict["What would"].startswith("use --weights q8: ")
    assert "; with --weights q4, " in verdict["Least RAM"]
    assert verdict_of("demo", "--memory", "2MiB")["What would"].startswith("leave out --memory: ")


def test_the_least_memory_is_enough_and_not_much_more(checkpoint):
    least = json_of("info", checkpoint("llama"))["least_memory"]["to_run"]
    generate = ("generate", checkpoint("llama"), "--token-ids", 5, "-n", 1, "--memory")
    assert len(json_of(*generate, least)["token_ids"]) == 1
    assert "memory" in refusal_of(*generate, least - (24 << 20))


def test_info_on_a_converted_model_lists_its_one_format(converted):
    info = json_of("info", converted)
    assert (info["converted"], list(info["weight_formats"])) == (True, ["q4"])


def test_a_converted_model_chats_as_its_source_does(folder, converted):
    arguments = ("-p", "hi", "-n", 12, "--ignore-eos")
    expected = output_of("generate", folder, "--weights", "q4", *arguments)
    assert output_of("generate", converted, *arguments) == expected


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v4"])
def test_perplexity_follows_from_the_logits(tmp_path, text_file, name):
    folder = checkpoints.build(name, vocab_size=texts.VOCAB_SIZE).write(tmp_path / "model")
    texts.write_tokenizer(folder)
    llm = abyssal.LLM(folder, weights="f32", cache="f32")
    ids = llm.tokenize(TEXT)[:41]  # BOS and 40 more.
    logits = llm.logits(ids)[:-1].astype(np.float64)
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(40), ids[1:]]
    exact = ("--weights", "f32", "--cache", "f32")
    result = json_of("eval", folder, "--text", text_file, "--max-tokens", 40, *exact)
    assert result["scored_tokens"] == 40
    assert result["perplexity"] == pytest.approx(math.exp(losses.mean()), rel=1e-4)
    assert "kl_divergence" not in result


def test_eval_compares_with_exact_mode_unless_converted(folder, converted, text_file):
    text = ("--text", text_file, "--window", 32)
    direct = json_of("eval", folder, "--weights", "q4", *text)
    assert (direct["reference_weights"], direct["reference_cache"]) == ("f32", "f32")
    assert direct["kl_divergence"] > 0
    assert json_of("eval", converted, "--reference", folder, *text) == direct

    alone = json_of("eval", folder, "--weights", "q4", "--reference-weights", "none", *text)
    assert alone == json_of("eval", converted, *text)
    assert "kl_divergence" not in alone


def test_eval_reads_windows_text(folder, text_file):
    expected = output_of("eval", folder, "--text", text_file)
    assert "KL divergence" in expected
    text_file.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert output_of("eval", folder, "--text", text_file) == expected


@pytest.mark.parametrize(
    ("content", "cause"), [(TEXT.encode("utf-16"), "not UTF-8"), (b"", "too short")], ids=range(2)
)
def test_eval_refuses_other_text(folder, text_file, content, cause):
    text_file.write_bytes(content)
    assert cause in refusal_of("eval", folder, "--text", text_file)


def test_bench_runs_every_combination(folder):
    results = json_of(
        "bench", folder, "-p", "8,0", "-n", 2, "-d", "0,70", "--batch", "1,3", "-r", 1
    )
    assert [(row["depth"], row["batch"], row["phase"], row["tokens"]) for row in results] == [
        (depth, batch, *phase)
        for depth in (0, 70)
        for batch in (1, 3)
        for phase in (("prefill", 8), ("decode", 2))
    ]
    assert all(row["tokens_per_second"] > 0 < row["weights_read_per_token"] for row in results)


def test_bench_prints_a_table(folder):
    printed = output_of("bench", folder, "-p", 0, "-n", 2)
    assert "decode" in printed
    assert "prefill" not in printed


def test_check_passes_on_this_machine():
    results = json_of("check", "--device", "cpu", "--threads", 1)
    assert results
    assert all(result["passed"] for result in results)


def test_a_failed_check_fails_the_command(monkeypatch, capsys):
    failure = {"kernels": "avx2", "operation": "linear q4", "cases": 1, "passed": False}
    failure |= {"error": math.inf, "tolerance": 0.1}
    monkeypatch.setattr(_core, "check_device", lambda *_: [failure])
    monkeypatch.setattr("abyssal._cli.check.fields_of", dict)
    monkeypatch.setattr(sys, "argv", ["abyssal", "check"])
    assert main() == 1
    printed = capsys.readouterr()
    assert "FAILED" in printed.out
    assert "linear q4 on avx2" in printed.err


def test_a_terminal_shows_progress(folder, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(_progress, "_REDRAW_SECONDS", 0)
    abyssal.LLM(folder)
    assert "Loading" in terminal.getvalue()


def test_ctrl_c_during_a_conversion_stops_it(folder, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _core.convert(folder, tmp_path / "out", make_options(weights="q4"), interrupt)
    with pytest.raises(abyssal.Error):
        abyssal.LLM(tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("summon",), 2, "summon"),
        (("info",), 2, "MODEL or --shape"),
        (("info", ".", "--layers", 2), 2, "--shape"),
        (("info", "--shape", "deepseek-v9"), 1, "deepseek-v2-lite"),
        (("info", "./no/such/model"), 1, "./no/such/model"),
        (("convert", "out"), 2, "MODEL and OUT"),
        (("eval", ".", "--text", "no-such-file"), 1, "no-such-file"),
        (("bench", ".", "-p", 0, "-n", 0), 2, "nothing to measure"),
        (("bench", ".", "--batch", "1,0"), 2, "--batch"),
        (("bench", ".", "-d", 2**31 - 1), 1, "tokens to cache"),
        (("check", "--device", "abacus"), 1, "abacus"),
        (("check", "--device", "cuda:63"), 1, "device 'cuda"),
        (("info", "demo", "--experts", "disk"), 1, "experts must be"),
        (("info", "demo", "--experts", "gpu"), 1, "needs device=cuda"),
    ],
)
def test_bad_input_gives_one_line(arguments, status, cause):
    assert cause in refusal_of(*arguments, status=status)


def test_bench_times_attention_for_every_depth_and_count_of_queries(checkpoint):
    timings = json_of("bench", checkpoint("deepseek-v3.2"), "--attention", "1,4", "-d", "6,100")
    # 24 heads of 32 score each key, for the rows that see more than the top 8.
    assert [(t["depth"], t["next_n"], t["indexer_multiply_adds"] / 768) for t in timings] == [
        (6, 1, 0),
        (6, 4, 9 + 10),
        (100, 1, 101),
        (100, 4, 101 + 102 + 103 + 104),
    ]
    assert "next_n" in refusal_of("bench", checkpoint("deepseek-v3.2"), "--attention", 9)
    assert "no sparse attention" in refusal_of("bench", checkpoint("deepseek-v3"), "--attention", 1)


def test_a_profile_counts_what_the_shapes_imply(checkpoint):
    model = checkpoints.build("deepseek-v3").config
    hidden, heads = model["hidden_size"], model["num_attention_heads"]
    sizes = ("-p", 0, "-n", 2, "-d", 10, "-r", 1, "--weights", "f32", "--profile")
    [result] = json_of("bench", checkpoint("deepseek-v3"), *sizes)
    profile = {each["operation"]: each for each in result["profile"]}
    head = profile[f"linear f32 {model['vocab_size']}x{hidden}"]
    weights = model["vocab_size"] * hidden
    assert (head["calls"], head["bytes"], head["multiply_adds"]) == (2, 8 * weights, 2 * weights)
    pair = 2 * model["kv_lora_rank"] + model["qk_rope_head_dim"]
    assert profile["attend"]["multiply_adds"] == 3 * heads * (11 + 12) * pair
    experts = model["num_experts_per_tok"] + model["n_shared_experts"]
    down = 2 * 2 * experts * hidden * model["moe_intermediate_size"]  # Two tokens, two layers.
    assert profile["experts, down"]["multiply_adds"] == down
    assert "experts, down" in output_of("bench", checkpoint("deepseek-v3"), *sizes)


def test_the_speed_limit_follows_from_the_shape_and_the_ceilings():
    """For 8 layers of V2-Lite, in which a token multiplies with 663 M weights outside the head."""
    options, shape = make_options(weights="q4"), _core.Shape("deepseek-v2-lite", 8)
    ceilings = _core.measure_ceilings(options)
    reads = 1 / ceilings.read_bytes_per_second
    floats = 1 / ceilings.f32_multiply_adds_per_second
    integers = 1 / ceilings.int8_multiply_adds_per_second
    pairs = 1 / ceilings.attention_multiply_adds_per_second
    one_token = _core.describe(shape, options).memory.weights_read_per_token
    more_experts = 7 * (34.9 - 6) * 3 * 2048 * 1408 * 4.5 / 8
    # A prompt skips the last MLP's 69.3 M. W_UK and W_UV are q8, and the routers are floats.
    bytes_ = max(integers, 1 / ceilings.q8_multiply_adds_per_second)
    products = (663e6 - 69.3e6 - 16.8e6 - 0.8e6) * integers + 16.8e6 * bytes_ + 0.8e6 * floats
    for phase, tokens, depth, batch, seconds in [
        ("DECODE", 1, 0, 1, one_token * reads),
        ("DECODE", 1, 8192, 1, one_token * reads + 1141e6 * pairs),
        ("DECODE", 1, 0, 8, (one_token + more_experts) / 8 * reads),
        ("PREFILL", 512, 0, 1, products + 10.5e6 * pairs),
        ("PREFILL", 512, 8192, 1, products + 268e6 * min(integers, pairs) + 346e6 * pairs),
    ]:
        workload = _core.Workload(_core.Phase[phase], tokens, depth, batch)
        limit = _core.speed_limit(shape, options, workload, ceilings)
        assert limit == pytest.approx(1 / seconds, rel=0.005)


def test_a_ceiling_counts_the_products_and_the_attention_that_ran(checkpoint):
    options = make_options(weights="f32", max_context=256, draft_tokens=0)
    ceilings = _core.measure_ceilings(options)
    benchmark = _core.Benchmark.load(checkpoint("deepseek-v3"), options)
    workload = _core.Workload(_core.Phase.DECODE, 3, 20, 1)
    profile = benchmark.profile(workload, ceilings)
    least = sum(each.least_seconds for each in profile if each.multiply_adds)
    assert benchmark.ceiling(workload, ceilings) == pytest.approx(3 / least)
    deeper = _core.Workload(_core.Phase.DECODE, 3, 200, 1)
    assert benchmark.ceiling(deeper, ceilings) < benchmark.ceiling(workload, ceilings)


def test_a_trace_has_the_tasks_of_more_threads_than_there_are_cores(checkpoint):
    def most_tasks(threads):
        options = make_options(weights="f32", max_context=256, draft_tokens=0, threads=threads)
        benchmark = _core.Benchmark.load(checkpoint("deepseek-v3"), options)
        trace = benchmark.trace(_core.Workload(_core.Phase.PREFILL, 200, 0, 1))
        assert [each.operation for each in trace].count("add") == 6
        down = next(each for each in trace if each.operation == "experts, down")
        assert down.bytes > 0
        return max(map(len, down.regions), default=0)

    assert most_tasks(1) == 0 < most_tasks(2) < most_tasks(12)


def test_a_trace_leaves_out_the_filling_of_the_cache(checkpoint):
    options = make_options(weights="f32", max_context=256, draft_tokens=0, threads=2)
    benchmark = _core.Benchmark.load(checkpoint("deepseek-v3"), options)
    first = benchmark.trace(_core.Workload(_core.Phase.DECODE, 1, 200, 1))[0]
    assert (first.operation, first.regions) == ("embed", [])


def test_the_scalar_kernels_have_no_ceiling(folder):
    sizes, scalar = ("-p", 2, "-n", 0, "-r", 1), {"ABYSSAL_ISA": "scalar"}
    assert json_of("bench", folder, *sizes, env=scalar)[0]["ceiling_share"] is None
    assert "vector kernels" in refusal_of("bench", folder, *sizes, "--profile", env=scalar)
