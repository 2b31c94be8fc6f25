"""Before rounding to integers, columns are balanced against the norm that feeds them."""

import numpy as np
import pytest

import checkpoints
import engines
import golden
from tensors import encode

READERS = ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa", "gate_proj", "up_proj")


@pytest.mark.parametrize("weights", ["q8", "q4"])
@pytest.mark.parametrize("name", ["youtu", "qwen2"])
def test_small_columns_on_large_activations_cost_nothing(checkpoint, tmp_path, name, weights):
    skewed = checkpoints.build(name)  # The same function, with every eighth channel an outlier.
    gains = np.where(np.arange(skewed.config["hidden_size"]) % 8 == 0, 8, 1).astype(np.float32)
    for key, tensor in skewed.tensors.items():
        if key.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
            skewed.tensors[key] = encode(tensor.floats() * gains, tensor.dtype)
        elif key.endswith(tuple(f".{reader}.weight" for reader in READERS)):
            skewed.tensors[key] = encode(tensor.floats() / gains, tensor.dtype)

    def error(folder):
        return np.median(golden.load(name).errors(engines.load(folder, weights=weights)))

    assert error(skewed.write(tmp_path)) < 1.25 * error(checkpoint(name))
