"""Multi-token prediction on random models. test_demo_model.py has it on a trained one."""

import collections
import json
import math

import numpy as np
import pytest

import checkpoints
import commands
import engines
import golden
from tensors import encode

# A random draft layer is right only by chance. This flattens both distributions until the draw
# that they share makes most drafts right, so that steps keep none, some and all of theirs.
HOT = 25.0
PROMPTS = [checkpoints.random_tokens(length, length) for length in (1, 5, 61, 70)]


def without_draft_tensors(name):
    model = checkpoints.build(name)
    prefix = f"model.layers.{model.config['num_hidden_layers']}."
    model.tensors = {key: value for key, value in model.tensors.items() if prefix not in key}
    return model


@pytest.mark.usefixtures("float_isa")
@pytest.mark.parametrize("name", golden.DRAFTING_VARIANTS)
@pytest.mark.parametrize("chunk", [None, 7])
def test_draft_logits_match_the_reference(checkpoint, name, chunk):
    llm = engines.exact(checkpoint(name), prefill_chunk=chunk)
    tokens, expected = golden.load_drafts(name)
    logits = np.array([llm.draft_logits(tokens[:length]) for length in golden.DRAFTED_LENGTHS])
    assert golden.relative_errors(logits, expected).max() < golden.EXACT


@pytest.mark.parametrize(
    ("name", "weights", "cache"),
    [
        *((name, "f32", "f32") for name in ("deepseek-v3", "deepseek-v3.2", "glm-5.2")),
        *(
            (name, "q4", "q8")
            for name in ("deepseek-v3", "deepseek-v3.2", "glm-5.2", "deepseek-v4")
        ),
    ],
)
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.0},
        {"temperature": HOT, "seed": 1},
        {"temperature": HOT, "seed": 2, "min_p": 0.5, "frequency_penalty": 3.0},
    ],
    ids=["greedy", "sampled", "penalised"],
)
def test_drafts_change_no_token_and_no_logprob(checkpoint, name, weights, cache, sampling):
    def generate(drafts):
        llm = engines.load(checkpoint(name), weights=weights, cache=cache, draft_tokens=drafts)
        return llm.generate(PROMPTS, 75, ignore_eos=True, logprobs=3, **sampling)

    plain = generate(0)
    assert not any(completion.drafts for completion in plain)
    assert generate("auto") == plain
    for drafts in (1, 2, 3):
        completions = generate(drafts)
        assert completions == plain
        if sampling["temperature"]:
            deepest = [completion.drafts[drafts - 1] for completion in completions]
            assert 0 < sum(c.accepted for c in deepest) < sum(c.checked for c in deepest)


def test_drafted_samples_follow_the_models_distribution(checkpoint):
    """A chi-square test of four tokens together, against the logits themselves."""
    prompt, top_k, temperature, samples = PROMPTS[1], 3, 2.0, 3000
    folder = checkpoint("deepseek-v3.2")
    plain = engines.exact(folder, draft_tokens=0)

    def continuations(tokens, length):
        if length == 0:
            yield (), 1.0
            return
        logits = plain.logits(tokens)[-1]
        best = np.argsort(-logits)[:top_k]
        weights = np.exp(logits[best] / temperature)
        for token, chance in zip(best.tolist(), weights / weights.sum(), strict=True):
            for rest, rest_chance in continuations([*tokens, token], length - 1):
                yield (token, *rest), chance * rest_chance

    expected = dict(continuations(prompt, 4))
    llm = engines.exact(folder, draft_tokens=2)
    completions = [
        llm.generate([prompt], 4, temperature, ignore_eos=True, top_k=top_k, seed=seed)[0]
        for seed in range(samples)
    ]
    assert sum(completion.drafts[0].accepted for completion in completions) > 10
    seen = collections.Counter(tuple(completion.token_ids) for completion in completions)
    assert set(seen) <= set(expected)
    chi_square = sum(
        (seen[tokens] - samples * chance) ** 2 / (samples * chance)
        for tokens, chance in expected.items()
    )
    freedom = len(expected) - 1
    assert chi_square < freedom + 3.5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("drafts", [1, 3])
def test_stops_and_lengths_cut_through_accepted_drafts(checkpoint, drafts):
    llm = engines.load(checkpoint("deepseek-v3.2"), draft_tokens=drafts, max_context=80)

    def generate(max_tokens, **keywords):
        return llm.generate([PROMPTS[2]], max_tokens, 1e5, ignore_eos=True, seed=5, **keywords)[0]

    whole = generate(None)
    assert (len(whole.token_ids), whole.finish_reason) == (80 - 61, "length")
    assert whole.drafts[-1].accepted > 2
    for count, token in enumerate(whole.token_ids, 1):
        assert generate(count).token_ids == whole.token_ids[:count]
        stopped = generate(None, stop_token_ids=[token])
        assert stopped.token_ids == whole.token_ids[: whole.token_ids.index(token) + 1]
        assert stopped.finish_reason == "stop"


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3.2"])
@pytest.mark.parametrize("chunk", [1, 20, None])
def test_running_out_of_pages_changes_no_bit(checkpoint, name, chunk):
    def generate(**options):
        llm = engines.load(checkpoint(name), weights="q4", prefill_chunk=chunk, **options)
        return llm.generate(PROMPTS, 100, HOT, ignore_eos=True, seed=3, logprobs=2)

    roomy = generate(draft_tokens=0)
    assert generate(draft_tokens=0, max_context=256) == roomy
    crowded = generate(draft_tokens=3, max_context=256)
    assert crowded == roomy
    assert all(each.drafts[0].accepted > 10 for each in crowded)


def test_an_unasked_draft_layer_never_costs_context(tmp_path):
    model = checkpoints.build("deepseek-v3", max_position_embeddings=2**24)
    model.config |= {"kv_lora_rank": 2048, "num_hidden_layers": 500}  # Its cache takes 34 TB.
    (tmp_path / "config.json").write_text(json.dumps(model.config))
    assert commands.json_of("info", tmp_path)["draft_tokens"] == 0
    assert commands.json_of("info", tmp_path, "--draft-tokens", 2)["draft_tokens"] == 2
    assert commands.json_of("info", tmp_path, "--max-context", 64)["draft_tokens"] == 3


def test_a_damaged_draft_layer_can_be_done_without(tmp_path):
    model = checkpoints.build("deepseek-v3")
    name = "model.layers.3.eh_proj.weight"
    model.tensors[name] = encode(model.tensors[name].floats() * np.nan, "F32")
    assert "draft_tokens=0" in engines.refusal(engines.load, model.write(tmp_path), weights="q4")
    assert engines.load(tmp_path, weights="q4", draft_tokens=0).generate(PROMPTS[:1], 1)


def test_a_declared_draft_layer_may_be_missing(tmp_path):
    folder = without_draft_tensors("deepseek-v3").write(tmp_path)
    llm = engines.exact(folder)
    assert llm.generate(PROMPTS[:1], 2)[0].drafts == []
    assert "draft layer" in engines.refusal(llm.draft_logits, [5, 6])
    assert "model.layers.3." in engines.refusal(engines.load, folder, draft_tokens=1)


def test_a_misshapen_draft_layer_is_left_out(tmp_path):
    model = checkpoints.build("deepseek-v3")
    model.tensors["model.layers.3.eh_proj.weight"] = encode(np.ones((2, 2)), "F32")
    assert "draft layer" in engines.refusal(engines.load(model.write(tmp_path)).draft_logits, [5])


def test_a_truncated_shard_of_the_draft_layer_is_not_passed_over(tmp_path):
    folder = checkpoints.build("deepseek-v3").write(tmp_path)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    name = "model.layers.3.eh_proj.weight"
    whole = (folder / index["weight_map"][name]).read_bytes()
    (folder / "draft.safetensors").write_bytes(whole[:-1])
    index["weight_map"][name] = "draft.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    message = engines.refusal(engines.load, folder)
    assert "draft.safetensors' is truncated" in message
    assert "draft_tokens=0" in message
    assert engines.load(folder, draft_tokens=0).generate(PROMPTS[:1], 1)


def test_a_model_without_a_draft_layer_refuses_a_count(checkpoint):
    message = engines.refusal(engines.load, checkpoint("deepseek-v2-lite"), draft_tokens=2)
    assert "num_nextn_predict_layers" in message


def test_a_fault_of_the_model_is_not_blamed_on_drafting(tmp_path):
    model = checkpoints.build("deepseek-v3")
    del model.tensors["model.norm.weight"]
    message = engines.refusal(engines.load, model.write(tmp_path), draft_tokens=1)
    assert "model.norm.weight" in message
    assert "draft" not in message


def test_draft_logits_of_nan_fail_no_request(checkpoint, tmp_path):
    model = checkpoints.build("deepseek-v3.2")
    name = "model.layers.3.hnorm.weight"
    model.tensors[name] = encode(model.tensors[name].floats() * np.nan, "F32")

    def generate(folder):
        return engines.exact(folder, draft_tokens=3).generate(PROMPTS, 20, 1.0, seed=1)

    assert generate(model.write(tmp_path)) == generate(checkpoint("deepseek-v3.2"))


@pytest.mark.parametrize(("tokens", "cause"), [([5], "at least 2"), ([5] * 62, "no room")])
def test_draft_logits_need_a_sequence_that_fits(checkpoint, tokens, cause):
    llm = engines.load(checkpoint("deepseek-v3"), max_context=64)
    assert cause in engines.refusal(llm.draft_logits, tokens)


def test_a_converted_model_keeps_its_draft_layer_unless_told(checkpoint, tmp_path):
    source = checkpoint("deepseek-v3.2")
    commands.output_of("convert", source, tmp_path / "with", "--weights", "q4")
    commands.output_of("convert", source, tmp_path / "bare", "--draft-tokens", 0)
    expected = engines.load(source, weights="q4").draft_logits(PROMPTS[2])
    assert np.array_equal(engines.load(tmp_path / "with").draft_logits(PROMPTS[2]), expected)
    assert commands.json_of("info", tmp_path / "bare")["draft_tokens"] == 0
    assert "the files lack one" in commands.output_of("info", tmp_path / "bare")
    assert "draft layer" in engines.refusal(engines.load, tmp_path / "bare", draft_tokens=1)


def test_info_says_why_a_draft_layer_is_left_out(checkpoint, tmp_path):
    def drafting(*arguments):
        lines = commands.output_of("info", *arguments).splitlines()
        return next(line.split(None, 1)[1] for line in lines if line.startswith("Drafting"))

    source = checkpoint("deepseek-v3")
    huge = {"vocab_size": 4_000_000, "hidden_size": 65536, "max_position_embeddings": 1 << 24}
    huge |= {"intermediate_size": 1 << 20, "n_routed_experts": 4096, "moe_intermediate_size": 65536}
    config = json.loads((source / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | huge))
    assert "left out for lack of memory" in drafting(tmp_path)
    assert drafting(tmp_path, "--draft-tokens", 2).startswith("up to 2")
    assert "--draft-tokens 0 leaves out" in drafting(source, "--draft-tokens", 0)
    assert drafting(checkpoint("qwen2"), "--draft-tokens", 0) == "none"
    assert drafting(checkpoint("qwen2")) == "up to 7 tokens by lookup"


def test_the_plan_counts_the_draft_layer_only_if_it_is_used(checkpoint):
    def plan(drafts):
        return commands.json_of("info", checkpoint("deepseek-v3.2"), "--draft-tokens", drafts)

    drafting, plain = plan("auto"), plan(0)
    assert (drafting["draft_tokens"], plain["draft_tokens"]) == (3, 0)
    assert drafting["architecture"] == plain["architecture"]
    assert drafting["memory"]["weights"] > plain["memory"]["weights"]
    assert 3 * drafting["memory"]["cache_per_token"] == 4 * plain["memory"]["cache_per_token"]
