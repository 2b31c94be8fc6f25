"""Writes format-vN: a tiny converted model and its logits, for later releases to keep opening.

Run it once for each new version of the format, with the Python that has abyssal installed.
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


def main():
    with tempfile.TemporaryDirectory() as scratch:
        source = checkpoints.build("moonlight", q_lora_rank=32, **SMALL).write(Path(scratch, "in"))
        out = Path(scratch, "out")
        commands.output_of("convert", source, out, "--weights", "q4")
        logits = engines.load(out, cache="f32").logits(checkpoints.random_tokens(16))
        np.save(out / "logits.npy", logits)
        version = read_container(out / "model.abyssal")[0]["__metadata__"]["format_version"]
        shutil.copytree(out, golden.FOLDER / f"format-v{version}")  # Never over an existing one.


if __name__ == "__main__":
    main()
