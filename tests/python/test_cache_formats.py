"""A rounded cache, read by later chunks of a prompt and by decoding.

Only dense models are used, because in others a small error flips a choice of experts.
"""

import numpy as np
import pytest

import engines
import golden

# Rounding to a step s errs by s / sqrt(12), which is here set against the values' own size. A float
# with m bits of mantissa has a step of at most 2^-m of its value. An 8-bit integer has one of
# 1/127 of its group's largest value, which is about 3 standard deviations.
ROUNDING = {"bf16": 2**-7 / 12**0.5, "fp8": 2**-3 / 12**0.5, "q8": 3 / 127 / 12**0.5}

# A value's error passes through attention as it is, and a key's times the spread of the scores,
# which is about 2 in these models. Those of their two layers are independent, so squares add.
GROWTH = (2 * (1**2 + 2**2)) ** 0.5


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
