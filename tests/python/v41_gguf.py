"""DeepSeek V4.1 in the layouts of `deepseek41`, as their converters' sources describe them."""

import itertools
import json
import re

import gguf
import numpy as np

import gguf_files
import v41_files

JOINED = "per_layer_token_embd.weight"
_INDEXER = {"attn.indexer.wk": "indexer.attn_k", "attn.indexer.k_norm": "indexer.k_norm"}
_CANDIDATES = ("candidate_source_layer_id", "candidate_topk_blocks", "candidate_block_size")


def llama_cpp(checkpoint):
    config, classes = checkpoint.config, v41_files.token_classes(checkpoint).tolist()
    model = _model(checkpoint, wkv="kv", q_weight="gate", k_weight="k", embed="embd")
    blocks = [f"blk.{layer}.engram_" for layer in config["engram_layer_ids"]]
    for block in blocks:
        model.tensors[f"{block}gate.weight"] *= model.tensors.pop(f"{block}k.weight")
    model.tensors[JOINED] = np.vstack([model.tensors.pop(f"{b}embd.weight") for b in blocks])
    multipliers, primes = _hashes(config)
    candidates = ("source_layer", "top_k_blocks", "block_size")
    return model.set(
        {
            ".attention.kv_source_layers": config["kv_source_layer_ids"],
            ".attention.indexer.source_layers": config["index_source_layer_ids"],
            **{
                f".attention.indexer.candidate_{theirs}": config[ours]
                for theirs, ours in zip(candidates, _CANDIDATES, strict=True)
            },
            ".ple.layers": config["engram_layer_ids"],
            ".ple.ngram_size": config["engram_max_ngram_size"],
            ".ple.heads_per_ngram": config["engram_n_heads"],
            ".embedding_length_per_layer_input": config["engram_head_dim"],
            ".ple.layer_multipliers": wide(multipliers),
            ".ple.head_vocab_sizes": wide(primes),
            ".ple.head_offsets": wide(primes.cumsum() - primes.ravel()),
            ".engram.pad_token_id": config["engram_pad_token_id"],
            ".engram.token_map": classes,
        }
    )


def vcruz305(checkpoint):
    config = checkpoint.config
    model = _model(checkpoint, wkv="wkv", q_weight="q", k_weight="k", embed="embd")
    _, primes = _hashes(config)
    return model.set(_engram_keys(checkpoint)).set(
        {
            **{f".attention.{key}": config[key] for key in _CANDIDATES},
            ".engram.max_ngram_size": config["engram_max_ngram_size"],
            ".engram.head_count": config["engram_n_heads"],
            ".engram.key_length": config["engram_head_dim"],
            ".engram.offsets": wide(primes.cumsum(1) - primes),
        }
    )


def ds4(checkpoint):
    """Without the keys that repeat parts of its config. The tables must be FP8."""
    model = _model(checkpoint, wkv="kv", q_weight="q_norm", k_weight="k_norm", embed="embd")
    for layer in checkpoint.config["engram_layer_ids"]:
        table = f"layers.{layer}.engram.embed"
        parts = [checkpoint.tensors[f"{table}.{part}"].data for part in ("weight", "scale")]
        del model.tensors[f"blk.{layer}.engram_embd.weight"]  # They come last.
        model.tensors[f"blk.{layer}.engram_embd.weight"] = np.hstack(parts).view(np.int8)
    model.set({key: None for key in model.keys if key.startswith(model.architecture)})
    config = json.dumps(v41_files.nested(checkpoint.config))
    own = {".config": config, ".engram.encoding": "e4m3_e8m0_32_row264"}
    return model.set(_engram_keys(checkpoint) | own)


def wide(numbers):
    """An array of uint64, for `Model.set`."""
    kinds = gguf.GGUFValueType
    return gguf.GGUFValue(np.ravel(numbers).tolist(), kinds.ARRAY, kinds.UINT64)


def _model(checkpoint, **engram_names):
    floats = checkpoint.dequantized()
    floats.config |= {"num_nextn_predict_layers": 0, "num_hash_layers": 0}
    model = gguf_files.Model(floats)
    names = _INDEXER | {f"engram.{ours}": f"engram_{new}" for ours, new in engram_names.items()}
    model.tensors = {
        re.sub("|".join(names), lambda found: names[found[0]], name): values
        for name, values in model.tensors.items()
    }
    return model


def _engram_keys(checkpoint):
    config, classes = checkpoint.config, v41_files.token_classes(checkpoint).tolist()
    multipliers, primes = _hashes(config)
    return {
        ".engram.layer_ids": config["engram_layer_ids"],
        ".engram.multipliers": wide(multipliers),
        ".engram.primes": wide(primes),
        ".engram.pad_id": classes[config["engram_pad_token_id"]],
        ".engram.token_map": classes,
    }


def _hashes(config):
    """Multipliers from NumPy's own generator, and primes, each with a row for every table."""
    layers, longest = config["engram_layer_ids"], config["engram_max_ngram_size"]
    bound = (2**63 - 1) // config["engram_compressed_vocab_size"] // 2
    drawn = [np.random.default_rng(10007 * layer).integers(0, bound, longest) for layer in layers]
    numbers = itertools.count(config["engram_vocab_size"])
    primes = (number for number in numbers if all(number % each for each in range(2, number)))
    count = len(layers) * (longest - 1) * config["engram_n_heads"]
    return 2 * np.array(drawn) + 1, np.fromiter(primes, np.int64, count).reshape(len(layers), -1)
