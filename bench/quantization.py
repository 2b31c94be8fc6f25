"""Scores each weight and cache format on a trained model, beside plain round-to-nearest Q4_0.

Every row is measured against the model in exact mode. The baseline is a float32 copy of the model
whose matrices have been through ggml's Q4_0 rounding. It runs in exact mode too, so unlike our q4
and q8 it pays nothing for rounding activations.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy BF16.
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

import programs

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32
KEPT_AT_8_BITS = ("embed_tokens.weight", "kv_b_proj.weight")
BASELINE = "rtn-q4_0"
CASES = {  # Weights and cache. Each changes one thing.
    BASELINE: ("f32", "f32"),
    **{weights: (weights, "f32") for weights in ("q4", "q8", "fp8")},
    **{f"{cache}-cache": ("f32", cache) for cache in ("bf16", "fp8", "q8")},
}

Floats = NDArray[np.float32]


def round_to_q4_0(blocks: Floats) -> Floats:
    """The value furthest from zero becomes level -8, of the levels from -8 to 7."""
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    return _round(blocks, extremes / np.float32(-8), highest=7)


def round_to_q8_0(blocks: Floats) -> Floats:
    return _round(blocks, np.abs(blocks).max(axis=1, keepdims=True) / 127, highest=127)


def _round(blocks: Floats, scales: Floats, highest: int) -> Floats:
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    levels = np.minimum(np.floor(blocks * inverses + 0.5), highest)
    return np.asarray(levels * scales.astype(np.float16), np.float32)


def round_tensor(name: str, tensor: NDArray[Any]) -> Floats:
    """Spends 4 bits on the same tensors as our q4 does."""
    values = tensor.astype(np.float32)
    if values.ndim != 2 or name.endswith(".mlp.gate.weight"):
        return values
    if values.shape[1] % BLOCK:
        raise SystemExit(f"Q4_0 cannot hold {name}: its rows are not a multiple of {BLOCK} long")
    rounding = round_to_q8_0 if name.endswith(KEPT_AT_8_BITS) else round_to_q4_0
    return rounding(values.reshape(-1, BLOCK)).reshape(values.shape)


def write_baseline(model: Path, folder: Path) -> None:
    if "quantization_config" in (model / "config.json").read_text():
        raise SystemExit(f"{model} is quantised already")
    for file in model.iterdir():
        if file.suffix == ".safetensors":
            rounded = {name: round_tensor(name, tensor) for name, tensor in load_file(file).items()}
            save_file(rounded, folder / file.name)
        elif file.suffix in (".json", ".model"):
            shutil.copyfile(file, folder / file.name)


def score(case: str, model: Path, text_flags: list[object]) -> Any:
    weights, cache = CASES[case]
    flags = ["--reference", model, "--weights", weights, "--cache", cache, *text_flags]
    if case != BASELINE:
        return programs.abyssal("eval", model, *flags)
    with tempfile.TemporaryDirectory() as folder:
        write_baseline(model, Path(folder))
        return programs.abyssal("eval", folder, *flags)


def print_table(scores: dict[str, Any]) -> None:
    row = "{:12} {:>14} {:>8} {:>11}".format
    first = next(iter(scores.values()))
    print(f"{first['scored_tokens']} tokens scored\n")
    print(row("", "KL divergence", "top-1", "perplexity"))
    print(row("exact", "", "", f"{first['reference_perplexity']:.3f}"))
    for case, result in scores.items():
        divergence, agreement = f"{result['kl_divergence']:.6f}", f"{result['top1_agreement']:.1%}"
        print(row(case, divergence, agreement, f"{result['perplexity']:.3f}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="folder or hub name"
    )
    add("--text", required=True, help="a UTF-8 file to score")
    add("--max-tokens", type=int, help="score only the text's start")
    add("--only", nargs="+", choices=CASES, default=list(CASES), help="the rows to measure")
    add("--json", action="store_true")
    arguments = parser.parse_args()

    model = Path(arguments.model)
    if not model.is_dir():
        wanted = ["*config.json", "tokenizer.json", "tiktoken.model", "model*.safetensors*"]
        model = Path(snapshot_download(arguments.model, allow_patterns=wanted))
    text_flags = ["--text", arguments.text]
    if arguments.max_tokens is not None:
        text_flags += ["--max-tokens", arguments.max_tokens]

    scores = {case: score(case, model, text_flags) for case in arguments.only}
    if arguments.json:
        print(json.dumps(scores))
    else:
        print_table(scores)


if __name__ == "__main__":
    main()
