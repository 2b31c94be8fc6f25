"""V4.1 at its full width: with Engram's tables cold on disk, beside the same tables in RAM.

It writes safetensors in the published formats, with fewer layers, experts, tokens and rows.
"""

import argparse
import json
import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models

import disk
import programs
from abyssal import _core
from abyssal._runtime.options import make_options

HIDDEN, QUERY_RANK, EXPERT_WIDTH, VOCAB, EXPERTS = 5120, 1280, 2304, 16384, 12
BUCKETS = 300_000  # Of each of a table's 24 hash functions, which makes it 1.9 GB.
TABLE_ROWS = 24 * (BUCKETS + 1000)
ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1}


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: float = 1  # Of its values, roughly.


class Layers(NamedTuple):
    """The published model's kinds, in about its proportions, but with both of its tables."""

    total: int

    @property
    def middle(self) -> int:
        return self.total // 2

    @property
    def engram(self) -> list[int]:
        return [1, self.middle - 1]

    @property
    def sources(self) -> list[int]:
        return [2, self.middle]

    def ratio(self, layer: int) -> int:
        return 0 if layer < 2 else 2 if layer < self.middle else 1


def config(layers: Layers) -> dict[str, object]:
    return {
        "model_type": "deepseek_v41",
        "num_hidden_layers": layers.total,
        "hidden_size": HIDDEN,
        "num_attention_heads": 64,
        "moe_intermediate_size": EXPERT_WIDTH,
        "n_routed_experts": EXPERTS,
        "vocab_size": VOCAB,
        "compress_ratios": [layers.ratio(layer) for layer in range(layers.total)],
        "kv_source_layer_ids": layers.sources,
        "index_source_layer_ids": layers.sources,
        "engram_layer_ids": layers.engram,
        "engram_vocab_size": BUCKETS,
        "engram_num_embeddings": [TABLE_ROWS] * 2,
        "engram_compressed_vocab_size": VOCAB,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]},
    }


def fp8(stem: str, rows: int, columns: int, block_rows: int = 32) -> Iterator[Tensor]:
    yield Tensor(f"{stem}.weight", "F8_E4M3", (rows, columns))
    yield Tensor(f"{stem}.scale", "F8_E8M0", (rows // block_rows, columns // 32), columns**-0.5)


def bf16(stem: str, *shape: int) -> Tensor:
    return Tensor(f"{stem}.weight", "BF16", shape, shape[1] ** -0.5 if shape[1:] else 1)


def layer_tensors(layers: Layers, layer: int) -> Iterator[Tensor]:
    for branch in ("attn", "ffn"):
        yield Tensor(f"hc_{branch}_fn", "F32", (24, 4 * HIDDEN), HIDDEN**-0.5)
        yield Tensor(f"hc_{branch}_base", "F32", (24,))
        yield Tensor(f"hc_{branch}_scale", "F32", (3,))
        yield bf16(f"{branch}_norm", HIDDEN)
    yield from fp8("attn.wq_a", QUERY_RANK, HIDDEN)
    yield from fp8("attn.wq_b", 64 * 512, QUERY_RANK)
    yield from fp8("attn.wkv", 512, HIDDEN)
    yield from fp8("attn.wo_a", 8192, 4096)
    yield from fp8("attn.wo_b", HIDDEN, 8192)
    yield from (bf16("attn.q_norm", QUERY_RANK), bf16("attn.kv_norm", 512))
    yield Tensor("attn.attn_sink", "F32", (64,))
    if layer in layers.sources:
        for name in ("wkv", "wgate")[: layers.ratio(layer)]:
            yield bf16(f"attn.compressor.{name}", 512, HIDDEN)
        yield from (bf16("attn.compressor.norm", 512), bf16("attn.indexer.k_norm", 128))
        yield from (
            bf16("attn.indexer.wk", 128, 512),
            bf16("attn.indexer.weights_proj", 32, HIDDEN),
        )
        yield from fp8("attn.indexer.wq_b", 32 * 128, QUERY_RANK)
    if layer in layers.engram:
        yield from fp8("engram.embed", TABLE_ROWS, 256, block_rows=1)
        yield from fp8("engram.wkv", 5 * HIDDEN, 24 * 256)
        yield from (Tensor(f"engram.{side}_weight", "BF16", (4, HIDDEN)) for side in "qk")
    yield from (bf16("ffn.gate", EXPERTS, HIDDEN), Tensor("ffn.gate.bias", "F32", (EXPERTS,), 0))
    wide, narrow = (EXPERT_WIDTH, HIDDEN), (HIDDEN, EXPERT_WIDTH)
    for name, (rows, columns) in {"w1": wide, "w3": wide, "w2": narrow}.items():
        yield from fp8(f"ffn.shared_experts.{name}", rows, columns)
        for stem in (f"ffn.experts.{expert}.{name}" for expert in range(EXPERTS)):
            yield Tensor(f"{stem}.weight", "I8", (rows, columns // 2))
            yield Tensor(f"{stem}.scale", "F8_E8M0", (rows, columns // 32), columns**-0.5 / 3)


def contents(tensor: Tensor, random: np.random.Generator) -> Iterator[bytes]:
    """Large tensors repeat a run of random values."""
    count = math.prod(tensor.shape)
    run = min(count, 4_000_037)
    if tensor.dtype == "F8_E8M0":
        values = bytes([127 + round(math.log2(tensor.size))]) * run
    elif ITEM_BYTES[tensor.dtype] == 1:
        codes = np.frombuffer(random.bytes(run), np.uint8)
        values = (codes if tensor.dtype == "I8" else codes & 0xBF).tobytes()  # FP8 below 2.
    else:
        floats = random.standard_normal(run, np.float32) * np.float32(tensor.size)
        values = (floats if tensor.dtype == "F32" else floats.view(np.uint16)[1::2]).tobytes()
    for first in range(0, count, run):
        yield values[: (count - first) * ITEM_BYTES[tensor.dtype]]


def write_model(folder: Path, layers: Layers) -> Path:
    tensors = [bf16("embed", VOCAB, HIDDEN), bf16("head", VOCAB, HIDDEN), bf16("norm", HIDDEN)]
    for layer in range(layers.total):
        own = layer_tensors(layers, layer)
        tensors += [each._replace(name=f"layers.{layer}.{each.name}") for each in own]
    header, end = {}, 0
    for name, dtype, shape, _ in tensors:
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    random = np.random.default_rng(0)
    with (path := folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            file.writelines(contents(tensor, random))
    (folder / "config.json").write_text(json.dumps(config(layers)))
    tokenizer = Tokenizer(models.BPE({f"w{token}": token for token in range(VOCAB)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return path


def compare(path: Path, arguments: argparse.Namespace) -> None:
    def load(memory: int | None) -> _core.Benchmark:
        options = make_options(weights=arguments.weights, max_context=2048, memory=memory)
        return _core.Benchmark.load(path.parent, options)

    in_ram = load(None)
    disk.make_cold(path)
    on_disk = load(1 << 50)  # Under any limit, the tables stay in the file.
    if in_ram.info.memory.disk_tables:
        raise SystemExit("there is too little memory to hold the tables: use fewer --layers")

    for name, workload in {
        "decode": _core.Workload(_core.Phase.DECODE, arguments.tokens, 0, 1),
        "prefill": _core.Workload(_core.Phase.PREFILL, arguments.prompt, 0, 1),
    }.items():
        ratios, rates, shares = [], [], []
        for turn in range(arguments.rounds * (8 if name == "decode" else 1)):
            disk.make_cold(path)
            order = (in_ram, on_disk) if turn % 2 else (on_disk, in_ram)
            rate = {engine: engine.tokens_per_second(workload) for engine in order}
            ratios.append(rate[on_disk] / rate[in_ram])
            rates.append(rate[on_disk])
            if name == "decode" and turn % 4 == 0:
                ceilings = _core.measure_ceilings(make_options())
                shares.append(rate[on_disk] / on_disk.ceiling(workload, ceilings))
        print(
            f"{name}: {statistics.median(rates):.1f} tokens/s from cold tables, "
            f"{statistics.median(ratios):.1%} of that in RAM "
            f"({min(ratios):.0%} to {max(ratios):.0%})"
            + (f", {statistics.median(shares):.0%} of the ceiling" if shares else ""),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=10, help="at least 6")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--tokens", type=int, default=4, help="to decode in each turn")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    programs.BUILD.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=programs.BUILD) as folder:
        compare(write_model(Path(folder), Layers(arguments.layers)), arguments)


if __name__ == "__main__":
    main()
