"""Several ranks against one. `make test-mpi` runs these."""

import functools
import itertools

import numpy as np
import pytest

import checkpoints
import commands
import gguf_files
import golden
import jobs
from engines import convert
from jobs import EXACT, call
from rank_program import run_case
from variants import DSPARK_VARIANTS, ROUNDING_VARIANTS, V4_VARIANTS, VARIANTS

COUNTS = (2, 3, 4)
SPLITS = ("width", "expert")
FORMATS = ("bf16", "fp8", "q8", "q4")
# They reach ragged blocks, stacked parts, shared key heads and cuts inside a block.
CONVERTED = ("deepseek-v3-fp8", "kimi-k2.5", "awkward-mla", "qwen2", "awkward-gqa", *V4_VARIANTS)
SUM = [{"role": "user", "content": "What is 418 + 267?"}]

every_count = pytest.mark.parametrize("count", COUNTS)


def variants_for(count):
    """A rank needs a head, or in V4 a group of them."""
    return [
        name
        for name, each in VARIANTS.items()
        if each.config.get("o_groups", each.config["num_attention_heads"]) >= count
    ]


def layouts_of(name, turn):
    """Awkward sizes, shared key heads and V4.1 get every count and split. The rest take turns."""
    counts = [count for count in COUNTS if name in variants_for(count)]
    splits = SPLITS if "n_routed_experts" in VARIANTS[name].config else ("width",)
    layouts = list(itertools.product(counts, splits))
    gets_all = name.startswith(("awkward", "qwen")) or name in ("llama", "deepseek-v4.1-dspark")
    return layouts if gets_all else [layouts[turn % len(layouts)]]


LAYOUTS = [(name, *each) for turn, name in enumerate(VARIANTS) for each in layouts_of(name, turn)]


@pytest.fixture(scope="module")
def converted(checkpoint, tmp_path_factory):
    @functools.cache
    def folder(name):
        return convert(checkpoint(name), tmp_path_factory.mktemp(name) / "converted")

    return folder


@pytest.fixture(scope="module")
def converted_demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo") / "q4"
    commands.output_of("convert", "demo", out, "--weights", "q4")
    return out


@pytest.fixture(scope="module")
def exact_results(checkpoint):
    @functools.cache
    def results(count):
        options = EXACT | {"prefill_chunk": 45}
        cases = {
            (name, split): (
                checkpoint(name),
                options | {"expert_split": split},
                jobs.golden_calls(name),
            )
            for name, its_count, split in LAYOUTS
            if its_count == count
        }
        return cases, jobs.results_of(jobs.mpirun(count), cases, ranks="mpi")

    return results


@pytest.mark.parametrize(("name", "count", "split"), LAYOUTS)
def test_exact_logits_are_those_of_one_rank(exact_results, count, name, split):
    cases, results = exact_results(count)
    logits, [completion] = results[name, split]
    alone, _ = run_case(*cases[name, split])
    assert golden.relative_errors(logits, alone).max() < golden.EXACT
    assert completion.token_ids == golden.load(name).tokens[-golden.GENERATED :]


@every_count
def test_drafts_match_their_reference(checkpoint, count):
    names = ("deepseek-v3", "deepseek-v3.2", "glm-5.2", *V4_VARIANTS)
    drafts = {name: golden.load_drafts(name) for name in names if name in variants_for(count)}
    cases = {
        (name, split): (
            checkpoint(name),
            EXACT | {"draft_tokens": 3, "expert_split": split},
            [call("draft_logits", tokens[:length]) for length in golden.DRAFTED_LENGTHS],
        )
        for turn, (name, (tokens, _)) in enumerate(drafts.items(), count)
        for split in [SPLITS[turn % 2]]
    }
    for (name, _), logits in jobs.results_of(jobs.mpirun(count), cases, ranks="mpi").items():
        assert golden.relative_errors(np.stack(logits), drafts[name][1]).max() < golden.EXACT


@every_count
def test_published_formats_are_cut_without_loss(checkpoint, converted, count):
    """Also from a converted file, whose panels are cut as they are."""
    names = set(variants_for(count)) - {*ROUNDING_VARIANTS, *DSPARK_VARIANTS}
    if count != 3:  # Only blocks with scales make a cut depend much on the count.
        scaled = (name for name in names if "quantization_config" in VARIANTS[name].config)
        names &= {*scaled, *CONVERTED}
    folders = {(name, "published"): checkpoint(name) for name in names if "long" not in name}
    folders |= {(name, "converted"): converted(name) for name in names & set(CONVERTED)}
    cases = {
        (name, kind): (folder, {"cache": "f32"}, jobs.golden_calls(name)[:1])
        for (name, kind), folder in folders.items()
    }
    for (name, kind), [logits] in jobs.results_of(jobs.mpirun(count), cases, ranks="mpi").items():
        expected = golden.load(name)
        errors = golden.relative_errors(logits[expected.positions], expected.logits)
        assert errors.max() < golden.EXACT, (name, kind)


@pytest.mark.parametrize(("count", "split"), [(2, "width"), (3, "width"), (2, "expert")])
def test_the_trained_model_answers_in_every_format(converted_demo, count, split):
    chat = [call("chat", SUM, temperature=0), call("logits", range(20, 60))]
    cases = {weights: ("demo", {"weights": weights}, chat) for weights in FORMATS}
    cases["converted"] = (converted_demo, {}, chat)
    results = jobs.results_of(
        jobs.mpirun(count), cases, ranks="mpi", expert_split=split, draft_tokens=2
    )
    for name, (reply, _) in results.items():
        assert "The sum is 685" in reply.text, name
        assert reply.drafts[0].accepted > 0
    if count == 2:  # Every cut then falls between blocks.
        assert np.array_equal(results["converted"][1], results["q4"][1])


@pytest.mark.parametrize("count", [2, 4])
def test_gguf_blocks_are_cut_inside_their_groups(tmp_path, count):
    cases = {}
    for name, sizes in (("deepseek-v3", gguf_files.WIDE_MLA), ("qwen2", gguf_files.WIDE_GQA)):
        model = gguf_files.build(name, **sizes).quantize(gguf_files.mixed)
        path = model.write(tmp_path / f"{name}.gguf")
        convert(path, tmp_path / name)
        for each in (path, tmp_path / name):
            cases[each.name] = (each, {"cache": "f32"}, [call("logits", range(40))])
    results = jobs.results_of(jobs.mpirun(count), cases, ranks="mpi")
    for name in ("deepseek-v3", "qwen2"):
        assert np.array_equal(results[name], results[f"{name}.gguf"])
        # A sum in another order may round an activation to the next 8-bit code.
        assert golden.relative_errors(results[name][0], run_case(*cases[name])[0]).max() < 0.05


def test_v4s_blocks_are_cut_between_groups_of_heads(tmp_path):
    """Three ranks hold two groups, one and one."""
    sizes = gguf_files.WIDE_V4 | {"o_lora_rank": 32}
    model = gguf_files.build("deepseek-v4", **sizes).quantize(gguf_files.low_bit_v4)
    path = model.write(tmp_path / "model.gguf")
    convert(path, tmp_path / "converted")
    calls = [call("logits", range(40)), call("draft_logits", range(40))]
    cases = {each.name: (each, {"cache": "f32"}, calls) for each in (path, tmp_path / "converted")}
    results = jobs.results_of(jobs.mpirun(3), cases, ranks="mpi")
    logits, drafts = results[path.name]
    assert all(map(np.array_equal, results["converted"], (logits, drafts)))
    alone, its_drafts = run_case(*cases[path.name])
    assert golden.relative_errors(logits, alone).max() < 0.05
    assert golden.relative_errors(drafts[0], its_drafts[0]) < 0.05


def test_a_latent_wider_than_all_heads_is_cut_from_a_converted_file(tmp_path):
    """Only decoding reads the transposed copy, which then has more rows than its tensor."""
    sizes = gguf_files.WIDE_MLA | {
        "num_attention_heads": 3,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    }
    model = gguf_files.build("deepseek-v3", fused=True, **sizes)
    path = model.quantize(lambda _: gguf_files.Type.Q8_0).write(tmp_path / "model.gguf")
    convert(path, tmp_path / "converted")
    cases = {
        each.name: (each, {"prefill_chunk": 1}, [call("logits", range(9))])
        for each in (path, tmp_path / "converted")
    }
    results = jobs.results_of(jobs.mpirun(2), cases, ranks="mpi")
    assert np.array_equal(results["converted"], results["model.gguf"])


def test_batch_mates_drafts_and_reuse_change_no_bit(tmp_path):
    """It is so wide that a batch is summed in two rounds, and a single row in one."""
    config = VARIANTS["deepseek-v3.2"].config | {"hidden_size": 2048}
    folder = checkpoints.build("deepseek-v3.2", **config).write(tmp_path)
    prompts = [[(5 * i + j) % 90 for j in range(70 + i)] for i in range(12)]
    sampled = {"max_tokens": 8, "temperature": 1, "seed": 3, "logprobs": 5, "ignore_eos": True}
    alone, together = (call("generate", some, **sampled) for some in (prompts[:1], prompts))
    cases = {
        "plain": (folder, {"draft_tokens": 0}, [alone, together]),
        "drafting": (folder, {"draft_tokens": 3}, [together]),
        "reusing": (folder, {"prefix_cache": True}, [alone, alone]),
    }
    results = jobs.results_of(jobs.mpirun(3), cases, ranks="mpi", prefill_chunk=1024)
    [expected], batch = results["plain"]
    assert batch[0].logprobs == results["drafting"][0][0].logprobs == expected.logprobs
    [first], [repeat] = results["reusing"]
    assert (repeat.cached_tokens, repeat.logprobs) == (64, first.logprobs)


def test_a_refused_call_leaves_the_ranks_in_step(tmp_path):
    model = checkpoints.build("llama")
    model.tensors["model.embed_tokens.weight"].data[95] = 0x7FC0  # NaN.
    sound = call("logits", range(70))
    cases = {"": (model.write(tmp_path), EXACT, [sound, call("logits", [95] * 70), sound])}
    before, refusal, after = jobs.results_of(jobs.mpirun(2), cases, ranks="mpi")[""]
    assert "NaN" in refusal
    assert np.array_equal(before, after)
