"""The time to a long prompt's first token: computed, and restored from disk by a new process."""

import argparse
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

import disk
import programs
from abyssal import _core
from abyssal._runtime.options import make_options
from abyssal._runtime.request import make_request

_REPLY_TOKENS = 16


@dataclass(frozen=True)
class Reply:
    seconds: float  # To its first token.
    cached_tokens: int
    tokens: list[int | None]
    read_bytes: int
    read_seconds: float


def write_thin_model(folder: Path) -> Path:
    """DeepSeek-V2-Lite's KV cache, whole, under two heads and so little else that it runs soon."""
    layers, hidden, latent, rotary, head, vocabulary = 27, 64, 512, 64, 32, 1024
    config = {
        "model_type": "deepseek_v2",
        "num_hidden_layers": layers,
        "first_k_dense_replace": layers,
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "num_attention_heads": 2,
        "q_lora_rank": None,
        "qk_nope_head_dim": head,
        "v_head_dim": head,
        "vocab_size": vocabulary,
        "max_position_embeddings": 163840,
    }
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (2 * (head + rotary), hidden),
        "self_attn.kv_a_proj_with_mqa": (latent + rotary, hidden),
        "self_attn.kv_a_layernorm": (latent,),
        "self_attn.kv_b_proj": (4 * head, latent),
        "self_attn.o_proj": (hidden, 2 * head),
    } | {f"mlp.{name}_proj": (hidden, hidden) for name in ("gate", "up", "down")}
    shapes = {f"model.layers.{i}.{name}": layer[name] for i in range(layers) for name in layer}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, hidden))
    shapes["model.norm"] = (hidden,)
    normal = np.random.default_rng(0).standard_normal
    tensors = {
        f"{name}.weight": (normal(shape) / shape[-1] ** (len(shape) / 2 - 0.5)).astype(np.float32)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    programs.run(*programs.ABYSSAL, "convert", folder, folder / "q8", "--weights", "q8")
    return folder / "q8"


def reply_to(engine: _core.Engine, prompt: list[int]) -> Reply:
    request = make_request(_REPLY_TOKENS, 0.0, True, {})
    request.prompt = prompt
    events: list[_core.Event] = []
    start = time.perf_counter()
    engine.submit(request)
    while not events:
        engine.step_into(events)
    seconds = time.perf_counter() - start
    while not engine.idle:
        engine.step_into(events)
    totals = engine.disk_cache_totals
    tokens = [event.token for event in events]
    return Reply(seconds, events[0].cached_tokens, tokens, totals.read_bytes, totals.read_seconds)


def serve(arguments: argparse.Namespace, folder: Path, times: int, wakes: bool) -> list[Reply]:
    options = make_options(max_context=arguments.tokens + 256, disk_cache=folder)
    engine = _core.Engine.load(arguments.model, options)
    vocabulary = range(engine.info.architecture.vocab_size)
    prompt = random.Random(0).choices(vocabulary, k=arguments.tokens)
    if wakes:
        disk.wake_memory(engine.info.memory.cache // 2048 * 4096)
    return [reply_to(engine, prompt) for _ in range(times)]


def in_a_new_process(
    arguments: argparse.Namespace, folder: Path, times: int = 1, wakes: bool = False
) -> list[Reply]:
    for entry in folder.glob("abyssal-prompts/*"):
        disk.make_cold(entry)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(serve, arguments, folder, times, wakes).result()


def one_round(arguments: argparse.Namespace, folder: Path, from_ram: Reply) -> dict[str, float]:
    # Meanwhile, free memory goes idle.
    busy_rate = disk.read_rate_beside_work(folder / "probe")
    disk_rate = disk.read_rate(folder / "probe", 0.3)
    figures = {"the disk, GB/s": disk_rate / 1e9, "with the cores busy, GB/s": busy_rate / 1e9}
    for memory, wakes in (("idle memory", False), ("memory just freed", True)):
        [reply] = in_a_new_process(arguments, folder, wakes=wakes)
        if (reply.cached_tokens, reply.tokens) != (from_ram.cached_tokens, from_ram.tokens):
            raise SystemExit(f"the restored reply is {reply}, but that from RAM was {from_ram}")
        rate = reply.read_bytes / reply.read_seconds
        figures |= {
            f"restored into {memory}: first token, s": reply.seconds,
            f"restored into {memory}: GB/s": rate / 1e9,
            f"restored into {memory}: of the disk's rate": rate / disk_rate,
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="by default, a thin V2-Lite")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=programs.BUILD, help="on the disk to use")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        arguments.model = arguments.model or write_thin_model(folder / "model")
        (folder / "probe").write_bytes(random.randbytes(1 << 20) * 512)
        disk.make_cold(folder / "probe")
        computed, from_ram = in_a_new_process(arguments, folder, times=2)
        stored = sum(entry.stat().st_size for entry in folder.glob("abyssal-prompts/*"))
        rounds = [one_round(arguments, folder, from_ram) for _ in range(arguments.rounds)]
    print(
        f"{from_ram.cached_tokens} tokens of {stored / 1e9:.2f} GB gave the same reply as from RAM"
    )
    print(f"{'computed: first token, s':52}{computed.seconds:6.2f}")
    print(f"{'from RAM: first token, s':52}{from_ram.seconds:6.2f}")
    for figure in rounds[0]:
        values = [each[figure] for each in rounds]
        print(
            f"{figure:52}{statistics.median(values):6.2f}  {min(values):.2f} to {max(values):.2f}"
        )


if __name__ == "__main__":
    main()
