"""Writes V4.1's golden logits: `python tests/golden/generate_v41.py [VARIANT ...]`.

Needs torch, transformers 5.27.1, Pillow, and `pip install --no-deps nemo-automodel==0.7.0`, which
reads the files as they are written. It also reports how far the logits move without each mechanism.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers
from clear_choices import clear_sequence
from generate import kept_positions
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.deepseek_v41 import attention, dspark
from nemo_automodel.components.models.deepseek_v41.config import DeepseekV41Config
from nemo_automodel.components.models.deepseek_v41.model import DeepseekV41ForCausalLM

import checkpoints
import golden
import v41_files
from variants import V41_VARIANTS

LEAST_EFFECT = 100 * golden.EXACT
BACKEND = BackendConfig(
    attn="eager", linear="torch", rms_norm="torch_fp32", experts="torch", dispatcher="torch"
)
attention.quantize_cache = dspark.quantize_cache = lambda values, **_: values


def read_files(checkpoint):
    """The config, the tokenizer and the tensors, with nothing for images."""
    with tempfile.TemporaryDirectory() as name:
        folder, tensors = checkpoint.write(Path(name)), {}
        config = json.loads((folder / "config.json").read_text())
        tokenizer = transformers.TokenizersBackend(tokenizer_file=str(folder / "tokenizer.json"))
        for file in folder.glob("*.safetensors"):
            tensors |= safetensors.torch.load_file(file)
    config["dtype"] = config["text_config"]["dtype"] = "float32"
    config["vision_config"]["num_hidden_layers"] = 0
    for_images = ("vision.", "aligner.", "image_")
    tensors = {name: each for name, each in tensors.items() if not name.startswith(for_images)}
    return DeepseekV41Config(**config), tokenizer, tensors


def fill(module, tensors):
    report = module.load_state_dict(module.state_dict_adapter.from_hf(tensors), strict=False)
    if report.unexpected_keys or any("bias_vl" not in name for name in report.missing_keys):
        raise SystemExit(f"nemo-automodel expects other tensors: {report}")
    assert all(each.dtype == torch.float32 for each in module.parameters())
    return module.eval()


def load_oracle(checkpoint):
    config, tokenizer, tensors = read_files(checkpoint)
    model = DeepseekV41ForCausalLM(config, backend=BACKEND, tokenizer=tokenizer)
    assert np.array_equal(model.model.engram_hash.token_map, v41_files.token_classes(checkpoint))
    return fill(model, tensors)


def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def omissions(model):
    """Patches that each switch off one mechanism."""
    hashing = model.model.engram_hash
    yield (
        "token classes",
        mock.patch.object(hashing, "token_map", torch.arange(len(hashing.token_map))),
    )
    yield (
        "the pad's class",
        mock.patch.object(hashing, "pad_id", model.config.text_config.engram_pad_token_id),
    )
    for number, layer in model.model.layers.items():
        if layer.engram:
            yield f"Engram {number}", mock.patch.object(layer, "engram", None)
        if indexer := layer.attn.indexer:
            yield f"selection {number}", mock.patch.object(indexer, "topk", sys.maxsize)
            if indexer.uses_candidates:
                yield f"candidates {number}", mock.patch.object(indexer, "uses_candidates", False)


def write_golden(name, checkpoint, model):
    tokens, margin = clear_sequence(lambda tokens: logits_of(model, tokens), checkpoint.variant)
    positions = kept_positions(len(tokens))
    logits = logits_of(model, tokens).numpy()[positions]
    print(f"{name}: least margin {margin:.1e}")
    for mechanism, patch in omissions(model):
        with patch:
            effect = golden.relative_errors(
                logits_of(model, tokens).numpy()[positions], logits
            ).max()
        print(f"  without {mechanism}: {effect:.1e}")
        if effect < LEAST_EFFECT:
            raise SystemExit(f"{name} hardly depends on {mechanism}")
    golden.Golden(tokens, positions, logits, golden.weights_digest(checkpoint)).save(name)


@torch.inference_mode()
def main():
    torch.set_num_threads(1)
    for name in sys.argv[1:] or V41_VARIANTS:
        checkpoint = checkpoints.build(name)
        write_golden(name, checkpoint, load_oracle(checkpoint))


if __name__ == "__main__":
    with torch.compiler.set_stance("force_eager"):
        main()
