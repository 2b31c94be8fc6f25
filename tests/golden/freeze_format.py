"""Writes format-vN: a tiny converted model and its logits, for later releases to keep opening.

Run it once for each new version of the format, with the Python that has abyssal installed.
format-vN-engram has what only V4.1 stores.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

import checkpoints
import commands
import engines
import golden
from tensors import read_container

# Every token takes every expert, so that a change of rounding can't change the routing.
SMALL = {
    "num_hidden_layers": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
}
# Sixteen tokens are too few for its indexers to leave any out.
SMALL_V41 = {
    **dict.fromkeys(("hidden_size", "moe_intermediate_size", "q_lora_rank", "o_lora_rank"), 32),
    **dict.fromkeys(("num_attention_heads", "o_groups", "index_n_heads"), 2),
    "head_dim": 64,
    "num_hidden_layers": 2,
    "compress_ratios": [2, 1, 0],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1],
    "candidate_source_layer_id": 1,
    "engram_layer_ids": [1],
    "engram_num_embeddings": [60],
    "engram_vocab_size": 5,
    "engram_n_heads": 1,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "num_nextn_predict_layers": 1,
    "dspark_target_layer_ids": [1],
    "dspark_n_routed_experts": 2,
    "dspark_num_experts_per_tok": 2,
}


def freeze(model, weights, ending=""):
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        commands.output_of("convert", model.write(Path(scratch, "in")), out, "--weights", weights)
        (out / "tokenizer.json").unlink(missing_ok=True)
        logits = engines.load(out, cache="f32").logits(checkpoints.random_tokens(16))
        np.save(out / "logits.npy", logits)
        version = read_container(out / "model.abyssal")[0]["__metadata__"]["format_version"]
        if not (frozen := golden.FOLDER / f"format-v{version}{ending}").exists():
            shutil.copytree(out, frozen)


def main():
    freeze(checkpoints.build("moonlight", q_lora_rank=32, **SMALL), "q4")
    freeze(checkpoints.build("deepseek-v4.1-fp4", **SMALL_V41), "fp8", "-engram")


if __name__ == "__main__":
    main()
