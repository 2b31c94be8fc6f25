"""What the golden logits of the sparse variants leave open."""

import numpy as np
import pytest

import checkpoints
import engines
import golden
from tensors import encode

TOP_K = 48  # Of "late-sparse".


@pytest.mark.parametrize(
    "keys",
    [{"index_topk_pattern": "FSFS"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}],
    ids=["pattern", "steps"],
)
def test_every_spelling_of_shared_selections_ignores_unused_indexers(tmp_path, keys):
    model = checkpoints.build("glm-5.2", indexer_types=["full"] * 4)
    del model.config["indexer_types"]
    model.config |= keys
    errors = golden.load("glm-5.2").errors(engines.exact(model.write(tmp_path)))
    assert errors.max() < golden.EXACT


def test_the_first_layer_has_no_selection_to_share(tmp_path):
    model = checkpoints.build("glm-5.2", indexer_types=["shared", "full", "full", "full"])
    assert "indexer_types" in engines.refusal(engines.load, model.write(tmp_path))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("weights", "cache"), [("f32", "bf16"), ("f32", "q8"), ("q8", "f32")])
def test_a_rounded_indexer_picks_nearly_the_same_tokens(checkpoint, tmp_path, weights, cache):
    """It must be far closer to the truth than an indexer that picks the worst tokens."""
    contrary = checkpoints.build("late-sparse")
    for name, tensor in contrary.tensors.items():
        if "weights_proj" in name:
            contrary.tensors[name] = encode(-tensor.floats(), tensor.dtype)

    def error(folder):
        llm = engines.load(folder, weights=weights, cache=cache, prefill_chunk=7)
        return np.median(golden.load("late-sparse").errors(llm)[TOP_K:])

    assert error(checkpoint("late-sparse")) < error(contrary.write(tmp_path)) / 4


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        *(
            ("deepseek-v3.2", f"model.layers.1.self_attn.indexer.{name}")
            for name in ("wk.weight", "k_norm.weight", "k_norm.bias")
        ),
        *(
            ("deepseek-v4", f"layers.1.attn.indexer.compressor.{name}")
            for name in ("wgate.weight", "ape", "norm.weight")
        ),
    ],
)
def test_a_nan_in_the_indexer_is_refused(tmp_path, variant, name):
    model = checkpoints.build(variant)
    model.tensors[name] = encode(model.tensors[name].floats() * np.nan, "F32")
    assert name in engines.refusal(engines.exact, model.write(tmp_path))
