"""Writes the tiny models as GGUF, with the `gguf` package's own names, keys and container."""

import enum
import re
import struct
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

import checkpoints
import seeded
import texts
import v4_gguf
from v4_tensors import is_v4

QUANTIZED = [
    Type[name]
    for family in (
        "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4",
        "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S",
    )
    for name in family.split()
]
IkType = enum.IntEnum(
    "IkType",
    {f"IQ{bits}_K": 135 + bits for bits in range(2, 7)}
    | {f"IQ{bits}_K_R4": 335 + bits for bits in range(2, 6)}
    | {"IQ2_KS": 145, "IQ3_KS": 156, "IQ4_KS": 144, "IQ5_KS": 152}
    | {"IQ4_KS_R4": 344, "IQ5_KS_R4": 352},
)
IK_VECTORS = Path(__file__).resolve().parents[1] / "golden" / "ik-types.npz"
# Sizes at which every row is whole blocks of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
WIDE_MLA = WIDE | {
    "q_lora_rank": 256,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 256,
    "v_head_dim": 64,
    "moe_intermediate_size": 256,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
}
# With all experts and entries chosen, no rounding can change a choice.
WIDE_V4 = {
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "compress_ratios": [4, 128, 0],
    "num_hash_layers": 1,
    "index_topk": 512,
    "moe_intermediate_size": 256,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
}
WIDE_GQA = WIDE | {"num_attention_heads": 4}

_ARCHITECTURES = {
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
    "deepseek_v4": "deepseek4",
    "deepseek_v41": "deepseek41",
}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_rope_head_dim": "rope_dimension_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "num_nextn_predict_layers": "nextn_predict_layers",
    "index_n_heads": "indexer_head_count",
    "index_head_dim": "indexer_key_length",
    "index_topk": "indexer_top_k",
}
_ROPE_KEYS = {
    "factor": "rope_scaling_factor",
    "original_max_position_embeddings": "rope_scaling_orig_ctx_len",
    "beta_fast": "rope_scaling_yarn_beta_fast",
    "beta_slow": "rope_scaling_yarn_beta_slow",
}


class Model:
    """A test may edit `keys` and `tensors` before it calls `write`."""

    def __init__(self, checkpoint, fused=False):
        config = checkpoint.config
        usual = "deepseek2" if "kv_lora_rank" in config else config["model_type"]
        self.architecture = _ARCHITECTURES.get(config["model_type"], usual)
        writer = gguf.GGUFWriter(None, self.architecture)
        _add_keys(writer, config, fused)
        self.keys = writer.kv_data[0]
        if is_v4(config):
            self.set(v4_gguf.keys(config))
            self.tensors = v4_gguf.tensors(checkpoint)
        else:
            self.tensors = _tensors(checkpoint, self.architecture, fused)
        self.types = {}
        self.values = {}  # Of the tensors that were quantised.

    def quantize(self, type_of):
        """Replaces the matrices that get a type with random blocks, whose bytes `tensors` holds."""
        for name, values in self.tensors.items():
            is_matrix = values.ndim > 1 and "gate_inp" not in name and "tid2eid" not in name
            if is_matrix and (kind := type_of(name)):
                self.types[name] = kind
                draw = _ik_rows if isinstance(kind, IkType) else _random_blocks
                self.tensors[name], self.values[name] = draw(name, values.shape, kind)
        return self

    def set(self, keys):
        """None removes a key. A name that starts with a dot is under the architecture's."""
        for name, value in keys.items():
            key = self.architecture + name if name.startswith(".") else name
            if value is None:
                del self.keys[key]
            elif isinstance(value, gguf.GGUFValue):
                self.keys[key] = value
            else:
                self.keys[key] = gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value))
        return self

    def add_vocabulary(self, **changes):
        """That of `texts.write_tokenizer`."""
        pieces = [*sorted(texts.pre_tokenizers.ByteLevel.alphabet()), *map("".join, texts.MERGES)]
        writer = gguf.GGUFWriter(None, self.architecture)
        fields = {
            "tokenizer_model": "gpt2",
            "tokenizer_pre": "gpt-2",
            "token_list": [texts.BOS, texts.EOS, *pieces, texts.USER, texts.ASSISTANT],
            "token_types": [3, 3, *[1] * len(pieces), 4, 4],
            "token_merges": list(map(" ".join, texts.MERGES)),
            "bos_token_id": texts.BOS_ID,
            "eos_token_id": texts.EOS_ID,
            "add_bos_token": True,
            "chat_template": texts.TEMPLATE,
        }
        for field, value in (fields | changes).items():
            getattr(writer, f"add_{field}")(value)
        self.keys |= writer.kv_data[0]
        return self

    def write(self, path, **writer_options):
        """Returns the first shard."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **writer_options)
        writer.kv_data[0] = dict(self.keys)
        for name, values in self.tensors.items():
            kind = self.types.get(name)
            if isinstance(kind, IkType):  # Given plain bytes, the package would look its size up.
                writer.add_tensor(name, values.view(np.int8), self.values[name].shape, kind)
            else:
                writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
        finish(writer)
        return writer.format_shard_names(path)[0]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def build(name, fused=False, **config_changes):
    return Model(checkpoints.build(name, **config_changes), fused)


def cut_into_parts(path, count):
    """Replaces the file with runs of its bytes, and returns them."""
    contents = np.fromfile(path, np.uint8)
    path.unlink()
    numbers = (str(number + 1).zfill(len(str(count))) for number in range(count))
    parts = [path.with_name(f"{path.name}.part{number}of{count}") for number in numbers]
    for part, run in zip(parts, np.array_split(contents, count), strict=True):
        run.tofile(part)
    return parts


def retype(path, numbers):
    """Changes what the header says of some matrices, and leaves their bytes."""
    data = bytearray(path.read_bytes())
    for name, number in numbers.items():
        entry = f"{name}.weight".encode()
        struct.pack_into("<I", data, data.index(entry) + len(entry) + 4 + 2 * 8, number)
    path.write_bytes(data)


def mixed(name):
    """A type for each tensor, so that stacked projections differ."""
    roles = ("attn_q", "attn_k", "attn_v", "output", "gate", "up", "down")
    index = next((i for i, role in enumerate(roles) if role in name), len(roles))
    first = (Type.Q4_K, Type.Q2_K, Type.Q6_K, IkType.IQ2_K, Type.Q4_1, Type.IQ2_XXS, Type.Q5_K)
    second = (
        Type.Q5_0,
        IkType.IQ4_KS_R4,
        Type.MXFP4,
        IkType.IQ3_KS,
        Type.IQ1_M,
        Type.Q8_0,
        Type.IQ3_S,
    )
    return (*(second if "blk.1." in name else first), Type.IQ4_XS)[index]


def low_bit_v4(name):
    """The experts are as in ds4's smallest file. Quantisers round V4's small tables too."""
    if "_exps" in name:
        return Type.Q2_K if "down" in name else Type.IQ2_XXS
    return Type.Q4_K if re.search(r"attn_kv\.|eh_proj|hc_", name) else Type.Q8_0


def _add_keys(writer, config, fused):
    writer.add_block_count(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0))
    for key, field in _KEYS.items():
        if config.get(key):
            getattr(writer, f"add_{field}")(config[key])
    if "scoring_func" in config:
        gating = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}[config["scoring_func"]]
        writer.add_uint32(f"{writer.arch}.expert_gating_func", gating)
    if "indexer_types" in config:
        types = [kind == "full" for kind in config["indexer_types"]]
        writer.add_array("glm-dsa.attention.indexer.types", types)
    if rank := config.get("kv_lora_rank"):
        rope = config["qk_rope_head_dim"]
        key, value = config["qk_nope_head_dim"] + rope, config["v_head_dim"]
        writer.add_key_length(key if fused else rank + rope)
        writer.add_value_length(value if fused else rank)
        if not fused:
            writer.add_key_length_mla(key)
            writer.add_value_length_mla(value)

    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    scaling = config.get("rope_scaling") or {}
    if scaling.get("type", scaling.get("rope_type")) == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        for key in _ROPE_KEYS.keys() & scaling.keys():
            getattr(writer, f"add_{_ROPE_KEYS[key]}")(scaling[key])
        if "mscale_all_dim" in scaling:
            writer.add_rope_scaling_yarn_log_mul(0.1 * scaling["mscale_all_dim"])


def _tensors(checkpoint, architecture, fused):
    config = checkpoint.config
    # The package's sparse architecture has all the names of the latent ones.
    family = "glm-dsa" if "kv_lora_rank" in config else architecture
    [family] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(family, config["num_hidden_layers"] + 1)
    stacks = {}
    for name, tensor in checkpoint.tensors.items():
        name = re.sub(r"experts\.\d+", "experts", name).replace(
            "correction_bias", "correction.bias"
        )
        stacks.setdefault(name, []).append(tensor.floats())

    tensors = {}
    for name, stack in stacks.items():
        values = np.array(stack) if ".experts." in name else stack[0]
        if "kv_b_proj" in name and not fused:
            by_head = values.reshape(config["num_attention_heads"], -1, values.shape[1])
            keys, values = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
            tensors[name.replace("kv_b", "k_b")] = keys.transpose(0, 2, 1)
            name = name.replace("kv_b", "v_b")
        if architecture == "llama" and re.search("[qk]_proj", name):
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            values = (
                values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        tensors[name] = values
    renamed = {names.get_name(name, (".weight", ".bias")): each for name, each in tensors.items()}
    if (config.get("rope_scaling") or {}).get("rope_type") == "llama3":
        renamed["rope_freqs.weight"] = _llama3_divisors(config)
    return renamed


def _llama3_divisors(config):
    scaling, width = config["rope_scaling"], config["hidden_size"] // config["num_attention_heads"]
    frequencies = config["rope_theta"] ** -(np.arange(0, width, 2) / width)
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / scaling["factor"])).astype(np.float32)


def _ik_rows(name, shape, kind):
    """Its quantiser's rows, four at a time in a random order, and their values."""
    with np.load(IK_VECTORS) as vectors:
        stored = [vectors[f"{kind.name} {shape[-1]}{what}"] for what in ("", " values")]
    order = seeded.integers(name, (np.prod(shape[:-1]) // 4,), 2)
    return [rows.reshape(2, -1)[order].reshape(*shape[:-1], -1) for rows in stored]


def _random_blocks(name, shape, kind):
    """Every bit is random, but for scales that centre the weights and keep outputs near one."""
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = seeded.integers(name, (np.prod(shape) // columns, size), 256).astype(np.uint8)
    centres = {Type.Q4_1: 7.5, Type.Q5_1: 15.5, Type.Q2_K: -1.5, Type.Q4_K: -7.5, Type.Q5_K: -15.5}

    def scale(scales):
        if kind == Type.MXFP4:
            blocks[:, 0] = 128 + np.round(np.log2(np.abs(scales)))
        elif kind == Type.IQ1_M:
            nibbles = scales.astype(np.float16).view(np.uint16)[:, None] >> [0, 4, 8, 12] & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        else:
            at = {Type.Q2_K: -2, Type.Q3_K: -1, Type.Q6_K: -1}.get(kind, 0)
            blocks.view(np.float16)[:, at] = scales
            if kind in centres:
                blocks.view(np.float16)[:, at + 1] = -centres[kind] * scales

    scale(np.ones(len(blocks)))
    unit = 1 / gguf.dequantize(blocks[:64], kind).std() / np.sqrt(shape[-1])
    signs = 2 * seeded.integers(f"{name} signs", (len(blocks),), 2) - 1
    scale(unit * signs * seeded.uniform(f"{name} scales", (len(blocks),), 0.5, 1.5))
    return blocks.reshape(*shape[:-1], -1), gguf.dequantize(blocks, kind).reshape(shape)
