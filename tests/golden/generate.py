"""Writes the golden logits: `python tests/golden/generate.py [VARIANT ...]`.

Needs torch, and transformers 5.27.1 for V4 or 5.17 for the others. With no name, it writes all the
variants that the installed release is for. Older releases scale V2's softmax and mask expert groups
wrongly.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

import checkpoints
import golden
from variants import DSPARK_VARIANTS, V4_VARIANTS, V41_VARIANTS, VARIANTS

# Rounding moves a router's keys by about 1e-6 of their size, and must not change a choice.
LEAST_MARGIN = 5e-5
MASKED = -1e30
PAGE = 64


class ClosestChoice(torch.overrides.TorchFunctionMode):
    """Finds the least relative gap between the last key that a top-k takes and the next one."""

    margin = float("inf")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        # `torch.topk` picks groups, experts and tokens. The method `.topk` picks the indexer's
        # tokens, and also the two scores that a group sums, where a swap is harmless.
        if function is torch.topk or (function is torch.Tensor.topk and args[1] > 2):
            keys, taken = args[0].sort(descending=True).values, result.values.shape[-1]
            if taken < keys.shape[-1]:
                last, following = keys[..., taken - 1], keys[..., taken]
                gaps = ((last - following) / last.abs())[following > MASKED]
                self.margin = min([self.margin, *gaps.tolist()])
        return result


def load_oracle(checkpoint):
    # transformers infers FP8 block sizes from shapes, which ragged edges defeat. It gets floats.
    plain = checkpoint.dequantized()
    if plain.config["model_type"] == "kimi_k2":
        plain.config["model_type"] = "deepseek_v3"  # As Kimi's own `auto_map` says.
    with tempfile.TemporaryDirectory() as folder:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            plain.write(Path(folder)),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
    if any(report.values()):
        raise SystemExit(f"transformers expects other tensors: {report}")
    return model


def kept_positions(count):
    """All of a short sequence. Of a long one, both sides of each page border, and the end."""
    positions = np.arange(count)
    if count <= 2 * PAGE:
        return positions
    at_border = np.isin(positions % PAGE, (0, PAGE - 1))
    return positions[at_border | (positions >= count - golden.GENERATED - 1)]


@torch.inference_mode()
def run_oracle(name):
    """Returns the golden record, and the margin of the closest choice in it."""
    checkpoint = checkpoints.build(name)
    variant, model = checkpoint.variant, load_oracle(checkpoint)
    tokens = checkpoints.random_tokens(variant.tokens - golden.GENERATED, variant.seed)
    with ClosestChoice() as closest:
        while True:
            logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
            if len(tokens) == variant.tokens:
                break
            tokens.append(torch.topk(logits[-1], 1).indices.item())
    positions = kept_positions(len(tokens))
    digest = golden.weights_digest(checkpoint)
    return golden.Golden(tokens, positions, logits.numpy()[positions], digest), closest.margin


def chosen(variants):
    """Those on the command line, or else all whose oracle is installed."""
    releases = {name: "5.27.1" if name in V4_VARIANTS else "5.17." for name in variants}
    possible = [name for name in variants if transformers.__version__.startswith(releases[name])]
    names = sys.argv[1:] or possible or variants
    for name in names:
        if name not in possible:
            raise SystemExit(f"{name} needs transformers {releases[name].rstrip('.')}")
    return names


def main():
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for name in chosen([name for name in VARIANTS if name not in V41_VARIANTS | DSPARK_VARIANTS]):
        record, margin = run_oracle(name)
        if margin < LEAST_MARGIN:
            raise SystemExit(f"{name}: a choice hangs on a margin of {margin:.1e}; change its seed")
        record.save(name)
        print(f"{name}: least margin {margin:.1e}")


if __name__ == "__main__":
    main()
