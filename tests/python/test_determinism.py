"""What must not change a result by a single bit: threads, batch mates and earlier requests."""

import numpy as np
import pytest

import engines
from checkpoints import random_tokens

FORMATS = [
    *[(weights, "auto") for weights in ("auto", "f32", "bf16", "fp8", "q8", "q4")],
    *[("q4", cache) for cache in ("f32", "bf16", "fp8", "q8")],
]
every_format = pytest.mark.parametrize(
    ("name", "weights", "cache"),
    [
        *[(name, *formats) for name in ("long-mla", "long-gqa") for formats in FORMATS],
        ("glm", "q4", "auto"),
        ("deepseek-v3.2", "q4", "q8"),
        ("late-sparse", "auto", "auto"),
        ("kimi-k2", "auto", "auto"),
        ("kimi-k2.5", "auto", "auto"),
        ("awkward-mla", "q4", "q8"),
        ("deepseek-v4-fp4", "auto", "q8"),
        ("deepseek-v4.1-fp4", "auto", "q8"),
        ("real-heads-fp8", "q4", "q8"),  # These two have the widths to attend in integers.
        ("qwen3", "q4", "q8"),
    ],
)

# The longest has enough keys for decoding to split them among threads.
PROMPTS = [random_tokens(length, seed=length) for length in (1, 300, 3, 62, 17)]


def decode(llm, prompts):
    """The log-probability of every token at each of a few steps, for each prompt."""
    completions = llm.generate(prompts, max_tokens=4, temperature=0, ignore_eos=True, logprobs=96)
    return [engines.logprob_table(completion) for completion in completions]


@pytest.mark.usefixtures("isa")
@every_format
def test_thread_count_changes_nothing(checkpoint, name, weights, cache):
    def run(threads):
        llm = engines.load(checkpoint(name), weights=weights, cache=cache, threads=threads)
        return decode(llm, PROMPTS)

    alone = run(threads=1)
    assert np.array_equal(run(threads=3), alone)
    assert np.array_equal(run(threads=8), alone)


@pytest.mark.usefixtures("isa")
@every_format
def test_batch_mates_change_nothing(checkpoint, name, weights, cache):
    llm = engines.load(checkpoint(name), weights=weights, cache=cache, prefill_chunk=128)
    alone = [decode(llm, [prompt])[0] for prompt in PROMPTS]
    assert np.array_equal(decode(llm, PROMPTS), alone)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("cache", ["f32", "bf16", "fp8", "q8"])
@pytest.mark.parametrize("name", ["deepseek-v3", "qwen2", "qwen3"])
def test_used_pages_carry_nothing_over(checkpoint, name, cache):
    fresh, used = (engines.load(checkpoint(name), cache=cache, max_context=192) for _ in range(2))
    used.logits(random_tokens(192))
    assert np.array_equal(decode(used, PROMPTS[2:]), decode(fresh, PROMPTS[2:]))
