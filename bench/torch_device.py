"""Decoding on a PyTorch device against transformers, on the same checkpoint in BF16."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from abyssal import _core
from abyssal._runtime.options import make_options

# DeepSeek-V2-Lite, where it differs from transformers' defaults.
V2_LITE = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 163840,
}


class Peer:
    """Its cache is made deep by repeating a short prompt's, which takes as long to read."""

    def __init__(self, model: Any, depth: int) -> None:
        self._model = model
        self._cache = model(torch.arange(64, device=model.device)[None]).past_key_values
        for layer in self._cache.layers:
            layer.keys = layer.keys.repeat(1, 1, depth // 64, 1)
            layer.values = layer.values.repeat(1, 1, depth // 64, 1)

    def decode(self, tokens: list[int]) -> None:
        for token in tokens:
            ids = torch.tensor([[token]], device=self._model.device)
            self._model(ids, past_key_values=self._cache).logits.float().cpu()
        self._cache.crop(-len(tokens))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--depth", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    config = transformers.DeepseekV2Config(num_hidden_layers=options.layers, **V2_LITE)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    settings = make_options(device=f"torch:{options.device}", max_context=options.depth + 64)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        ours = _core.Benchmark.load(Path(folder), settings)
    model.to(options.device)

    for depth in (64, options.depth):
        # At depth, one of the peer's steps can take seconds.
        tokens = list(range(100, 116 if depth == 64 else 101))
        peer = Peer(model, depth)
        work = _core.Workload(_core.Phase.DECODE, 16, depth, 1)
        rates: dict[str, list[float]] = {"abyssal": [], "eager": [], "grouped_mm": []}
        for _ in range(1 + options.rounds):
            rates["abyssal"].append(ours.tokens_per_second(work))
            for experts in ("eager", "grouped_mm"):
                model.set_experts_implementation(experts)
                started = time.perf_counter()
                peer.decode(tokens)
                rates[experts].append(len(tokens) / (time.perf_counter() - started))
        medians = (f"{name} {statistics.median(each[1:]):.2f}" for name, each in rates.items())
        print(f"Tokens a second at depth {depth}: {', '.join(medians)}", flush=True)


if __name__ == "__main__":
    main()
