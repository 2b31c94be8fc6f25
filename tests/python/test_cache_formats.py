"""A rounded cache, read by later chunks of a prompt and by decoding.

Only dense models and routing by token are used: elsewhere a small error flips a choice of experts.
"""

import functools

import numpy as np
import pytest

import checkpoints
import engines
import golden

# Rounding to a step s errs by s / sqrt(12), which is here set against the values' own size. A float
# with m bits of mantissa has a step of at most 2^-m of its value. An 8-bit integer has one of
# 1/127 of its group's largest value, which is about 3 standard deviations.
ROUNDING = {"bf16": 2**-7 / 12**0.5, "fp8": 2**-3 / 12**0.5, "q8": 3 / 127 / 12**0.5}

# A value's error passes through attention as it is, and a key's times the spread of the scores,
# which is about 2 in these models. Those of their two layers are independent, so squares add.
GROWTH = (2 * (1**2 + 2**2)) ** 0.5

V4_TOKENS = checkpoints.random_tokens(150)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("chunk", [45, 7, 1])
@pytest.mark.parametrize("cache", ROUNDING)
@pytest.mark.parametrize("name", ["youtu", "youtu-20-heads", "llama", "qwen3", "awkward-gqa"])
def test_error_is_that_of_rounding(checkpoint, name, cache, chunk):
    llm = engines.load(checkpoint(name), weights="f32", cache=cache, prefill_chunk=chunk)
    errors = golden.load(name).errors(llm)
    typical = GROWTH * ROUNDING[cache]
    # The lower bound fails if the cache is wider than was asked for.
    assert ROUNDING[cache] / 2 < np.median(errors) < typical
    assert errors.max() < 3 * typical


@pytest.fixture(scope="module")
def v4_errors(tmp_path_factory):
    """Against exact mode, for two layers with heads of the real width that see all entries."""
    layers = {"num_hidden_layers": 2, "compress_ratios": [128, 4], "num_nextn_predict_layers": 0}
    heads = {"num_attention_heads": 2, "o_groups": 2, "head_dim": 512, "qk_rope_head_dim": 64}
    model = checkpoints.build("deepseek-v4", index_topk=512, index_head_dim=64, **layers, **heads)

    @functools.cache
    def exact(window):
        model.config["sliding_window"] = window
        folder = model.write(tmp_path_factory.mktemp("v4"))
        return folder, engines.exact(folder).logits(V4_TOKENS)

    def errors(window, cache, chunk):
        folder, expected = exact(window)
        llm = engines.load(folder, weights="f32", cache=cache, prefill_chunk=chunk)
        return golden.relative_errors(llm.logits(V4_TOKENS), expected)

    return errors


@pytest.mark.parametrize("chunk", [45, 7, 1])
@pytest.mark.parametrize("cache", ROUNDING)
def test_so_it_is_in_v4_past_the_window(v4_errors, cache, chunk):
    errors, typical = v4_errors(128, cache, chunk), GROWTH * ROUNDING[cache]
    assert ROUNDING[cache] / 2 < np.median(errors[128:]) < typical
    assert errors.max() < 3 * typical


@pytest.mark.parametrize("chunk", [45, 1])
@pytest.mark.parametrize("cache", ROUNDING)
def test_v4_attends_to_its_entries_at_128_to_1(v4_errors, cache, chunk):
    """Beside a whole window, the first would weigh less than the rounding."""
    assert np.median(v4_errors(4, cache, chunk)[128:]) < GROWTH * ROUNDING[cache]


@pytest.mark.parametrize("cache", ["bf16", "q8"])
def test_v4_selects_nearly_the_same_entries(checkpoint, tmp_path, cache):
    """It must be far closer to the truth than attention to all of them.

    `fp8` has the same keys in the indexer, but its records alone err by about as much.
    """

    def error(folder):
        llm = engines.load(folder, weights="f32", cache=cache, prefill_chunk=7)
        return np.median(golden.load("deepseek-v4-fp4").errors(llm)[4:])

    dense = checkpoints.build("deepseek-v4-fp4", index_topk=512).write(tmp_path)
    assert error(checkpoint("deepseek-v4-fp4")) < error(dense) / 2
