"""Every variant against its reference, on all float kernels and however the prompt is cut."""

import numpy as np
import pytest

import checkpoints
import engines
import golden
from abyssal import _core
from variants import ROUNDING_VARIANTS, VARIANTS

every_variant = pytest.mark.parametrize("name", VARIANTS)


def chunk_sizes(tokens):
    """Whole, decoded, and between. Small chunks run absorbed and large ones expanded."""
    return [tokens, 1, 7, 45] if tokens < 512 else [tokens, 1, 200, 512]


@every_variant
def test_weights_are_those_of_the_golden_logits(name):
    assert golden.weights_digest(checkpoints.build(name)) == golden.load(name).weights_digest


@pytest.mark.usefixtures("float_isa")
@pytest.mark.parametrize(
    ("name", "chunk"),
    [(name, chunk) for name, variant in VARIANTS.items() for chunk in chunk_sizes(variant.tokens)],
)
def test_exact_mode_matches_transformers(checkpoint, name, chunk):
    llm = engines.exact(checkpoint(name), prefill_chunk=chunk)
    assert golden.load(name).errors(llm).max() < golden.EXACT


@pytest.mark.usefixtures("float_isa")
@every_variant
def test_generation_matches_transformers(checkpoint, name):
    expected = golden.load(name)
    prompt, reply = expected.tokens[: -golden.GENERATED], expected.tokens[-golden.GENERATED :]
    logits = expected.logits[-golden.GENERATED - 1 : -1].astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    [completion] = engines.exact(checkpoint(name)).generate(
        [prompt], max_tokens=len(reply), temperature=0, ignore_eos=True, logprobs=logits.shape[1]
    )

    assert completion.token_ids == reply
    distances = np.linalg.norm(engines.logprob_table(completion) - logprobs, axis=1)
    assert (distances / np.linalg.norm(logits, axis=1)).max() < golden.EXACT


@pytest.mark.usefixtures("float_isa")
@pytest.mark.parametrize("chunk", [45, 1])
@pytest.mark.parametrize(
    "name",
    [name for name in VARIANTS if name not in ROUNDING_VARIANTS and VARIANTS[name].tokens < 128],
)
def test_published_weights_lose_no_precision(checkpoint, name, chunk):
    llm = engines.load(checkpoint(name), weights="auto", cache="f32", prefill_chunk=chunk)
    assert golden.load(name).errors(llm).max() < golden.EXACT


@pytest.mark.parametrize("name", [*engines.INSTRUCTION_SETS, "sse9"])
def test_an_instruction_set_is_used_or_refused(checkpoint, monkeypatch, name):
    monkeypatch.setenv("ABYSSAL_ISA", name)
    if name in engines.INSTRUCTION_SETS and engines.cpu_has(name):
        assert _core.describe(checkpoint("llama"), _core.Options()).kernels == name
    else:
        assert name in engines.refusal(engines.load, checkpoint("llama"))
