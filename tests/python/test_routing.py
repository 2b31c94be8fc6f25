"""Changes to a router that must leave the logits alone, or must amount to another change."""

import itertools

import numpy as np
import pytest

import checkpoints
import engines
import golden
import seeded
from tensors import encode

TOKENS = golden.load("deepseek-v3").tokens


def change(model, ending, function):
    """Applies `function` to each tensor whose name ends so, and stores the result in float32."""
    names = [name for name in model.tensors if name.endswith(ending)]
    assert names
    for name in names:
        model.tensors[name] = encode(function(model.tensors[name].floats()), "F32")
    return model


@pytest.fixture
def logits(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def run(model, weights="f32"):
        return engines.load(model.write(next(folders)), weights=weights, cache="f32").logits(TOKENS)

    return run


# Below -1 every key is negative, so an excluded group whose keys were zeroed would win.
@pytest.mark.parametrize("shift", [3.0, -3.0])
def test_the_bias_chooses_experts_but_does_not_weight_them(logits, shift):
    model = checkpoints.build("deepseek-v3")
    change(model, checkpoints.ROUTER_BIAS, lambda bias: bias + shift)
    errors = golden.relative_errors(logits(model), golden.load("deepseek-v3").logits)
    assert errors.max() < golden.EXACT


@pytest.mark.parametrize("weights", ["auto", "bf16", "fp8", "q8", "q4"])
def test_biases_closer_than_bf16_can_tell_still_choose(logits, weights):
    def with_biases(values):
        model = change(checkpoints.build("moonlight"), "mlp.gate.weight", np.zeros_like)
        return logits(change(model, checkpoints.ROUTER_BIAS, lambda _: values), weights)

    ranks = np.argsort(seeded.bits("ranks", (16,)))
    close = with_biases(4 + 0.001 * ranks)
    assert np.array_equal(close, with_biases(ranks))
    assert not np.array_equal(close, with_biases(-ranks))


def test_groups_are_ranked_by_their_two_best_keys(logits):
    def with_biases(*groups):
        model = change(checkpoints.build("deepseek-v3"), "mlp.gate.weight", np.zeros_like)
        return logits(change(model, checkpoints.ROUTER_BIAS, lambda _: np.concatenate(groups)))

    best_key, best_total = [9, 0, 0, 0], [4, 4, 4, 4]
    first, second, nothing = [0, 6, 0, 5], [5.5, 0, 4.5, 0], [0, 0, 0, 0]
    assert np.array_equal(
        with_biases(best_key, first, best_total, second),
        with_biases(nothing, first, nothing, second),
    )


@pytest.mark.parametrize("name", ["deepseek-v2", "deepseek-v3", "unnormalised-router"])
def test_the_routed_scale_applies_once_and_spares_the_shared_expert(logits, name):
    folded = checkpoints.build(name, routed_scaling_factor=1.0)
    for expert in range(folded.config["n_routed_experts"]):
        change(folded, f".experts.{expert}.down_proj.weight", lambda weight: 2.5 * weight)
    scaled = checkpoints.build(name, routed_scaling_factor=2.5)
    assert golden.relative_errors(logits(scaled), logits(folded)).max() < golden.EXACT
