"""DSpark on random models: V4-Flash-0731's against DeepSeek's code, and V4.1's against NeMo's."""

import numpy as np
import pytest

import checkpoints
import commands
import engines
import golden
from variants import DSPARK_VARIANTS

HOT = 25.0  # So that the draw which model and drafter share makes most drafts right.
PROMPTS = [checkpoints.random_tokens(length, length) for length in (1, 5, 61, 120, 125, 250, 9, 2)]

both_models = pytest.mark.parametrize("name", DSPARK_VARIANTS)


def errors_of(llm, name):
    tokens = golden.load(name).tokens
    logits = np.array([llm.draft_logits(tokens[:length]) for length in golden.DSPARK_LENGTHS])
    return golden.relative_errors(logits, golden.load_blocks(name)[1])


@pytest.mark.usefixtures("float_isa")
@pytest.mark.parametrize("name", golden.DSPARK_DRAFTING_VARIANTS)
@pytest.mark.parametrize("chunk", [None, 7])
def test_draft_logits_match_the_reference(checkpoint, name, chunk):
    llm = engines.exact(checkpoint(name), prefill_chunk=chunk)
    assert errors_of(llm, name).max() < golden.EXACT


@both_models
def test_fewer_drafts_are_the_first_of_the_block(checkpoint, name):
    whole = engines.exact(checkpoint(name)).draft_logits(PROMPTS[2])
    smallest = engines.exact(checkpoint(name), draft_tokens=2, prefill_chunk=1, max_sequences=1)
    assert golden.relative_errors(smallest.draft_logits(PROMPTS[2]), whole[:2]).max() < golden.EXACT


def test_quantising_moves_no_scale_into_a_norm_that_the_windows_skip(tmp_path):
    """The first place's logits stay within what 8 bits cost, whatever `attn_norm` holds."""
    model = checkpoints.build("deepseek-v4-dspark", num_experts_per_tok=8, index_topk=512)
    for name, tensor in model.tensors.items():
        if name.startswith("mtp.") and name.endswith(("wq_a.weight", "attn.wkv.weight")):
            tensor.data[:, ::2] -= 4 << 7  # BF16's exponent: a sixteenth.
    folder = model.write(tmp_path)
    expected = engines.exact(folder).draft_logits(PROMPTS[2])[:1]
    actual = engines.load(folder, weights="q8", cache="f32").draft_logits(PROMPTS[2])[:1]
    assert golden.relative_errors(actual, expected).max() < 0.15


@both_models
@pytest.mark.parametrize("sampling", [{"temperature": 0.0}, {"temperature": HOT, "seed": 1}])
def test_drafts_change_no_token_and_no_logprob(checkpoint, name, sampling):
    """Eight sequences have more blocks than one pass takes."""

    def generate(drafts):
        llm = engines.load(checkpoint(name), weights="q4", cache="q8", draft_tokens=drafts)
        return llm.generate(PROMPTS, 24, ignore_eos=True, logprobs=3, **sampling)

    plain = generate(0)
    assert generate("auto") == plain
    for drafts in (1, 5):
        completions = generate(drafts)
        assert completions == plain
        if sampling["temperature"]:
            deepest = [each.drafts[-1] for each in completions if len(each.drafts) == drafts]
            assert 0 < sum(c.accepted for c in deepest) < sum(c.checked for c in deepest)


@both_models
def test_batch_mates_change_no_draft(checkpoint, name):
    llm = engines.load(checkpoint(name), draft_tokens=4, max_context=4096)

    def drafts(prompts):
        return [each.drafts for each in llm.generate(prompts, 20, HOT, ignore_eos=True, seed=2)]

    assert drafts(PROMPTS) == [drafts([prompt])[0] for prompt in PROMPTS]


@both_models
def test_a_reply_runs_to_the_end_of_the_context(checkpoint, name):
    def generate(drafts):
        llm = engines.load(checkpoint(name), draft_tokens=drafts, max_context=256)
        return llm.generate([PROMPTS[5][:230]], None, HOT, ignore_eos=True, seed=5)[0]

    drafted = generate(3)
    assert (len(drafted.token_ids), drafted.drafts[0].accepted > 0) == (26, True)
    assert drafted == generate(0)


@both_models
def test_a_page_is_reused_whatever_token_follows_it(checkpoint, name):
    llm = engines.load(checkpoint(name), draft_tokens=5, prefix_cache=True)
    page = checkpoints.random_tokens(256)
    assert [llm.generate([[*page, token]], 1)[0].cached_tokens for token in (5, 6)] == [0, 256]


@pytest.mark.parametrize("changes", [{"dspark_block_size": 8}, {"dspark_num_experts_per_tok": 6}])
def test_a_model_runs_without_a_drafter_that_is_past_the_limits(tmp_path, changes):
    folder = checkpoints.build("deepseek-v4.1-dspark", **changes).write(tmp_path)
    assert engines.bare(folder).info.draft_layer == "absent"
    assert "no DSpark that can run" in engines.refusal(engines.bare, folder, draft_tokens=1)


@both_models
def test_a_converted_model_keeps_it_unless_told(checkpoint, tmp_path, name):
    commands.output_of("convert", checkpoint(name), tmp_path / "with", "--weights", "f32")
    assert errors_of(engines.exact(tmp_path / "with"), name).max() < golden.EXACT
    commands.output_of("convert", checkpoint(name), tmp_path / "without", "--draft-tokens", 0)
    assert engines.bare(tmp_path / "without").info.draft_layer == "absent"


@pytest.mark.parametrize(
    ("name", "most"), [("deepseek-v4-dspark", 5), ("deepseek-v4.1-dspark", 5), ("deepseek-v4", 3)]
)
def test_more_drafts_than_a_drafter_makes_are_refused(checkpoint, name, most):
    for drafts in (most + 1, 100):
        message = engines.refusal(engines.load, checkpoint(name), draft_tokens=drafts)
        assert f"from 0 to {most}" in message
