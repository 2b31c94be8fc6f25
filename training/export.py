"""Writes a trained state as a deepseek_v32 checkpoint in block FP8, with its tokenizer."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

import network as net
from abyssal._text import tags
from vocabulary import build_tokenizer

LATENT_WIDTH = 512
CONTENT_WIDTH = 128
VALUE_WIDTH = 128
MAX_POSITIONS = 4096
FP8_BLOCK = 128
FP8_MAX = 448
# DeepSeek publishes these in BF16.
_NEVER_FP8 = ("embed_tokens", "lm_head", "gate", "eh_proj", "weights_proj")


def spread(attention: dict[str, Tensor]) -> dict[str, Tensor]:
    """One layer's attention at V3.2's widths. Random orthonormal maps keep every dot product."""

    def basis(width: int, rank: int, count: int = 1) -> Tensor:
        return torch.linalg.qr(torch.randn(count, width, rank)).Q

    # The latent gains in length what it gains in width, so that its RMS stays the same.
    gain = (LATENT_WIDTH / net.HIDDEN) ** 0.5
    latent = basis(LATENT_WIDTH, net.HIDDEN)[0]
    content = basis(CONTENT_WIDTH, net.CONTENT_RANK, net.HEADS)
    value = basis(VALUE_WIDTH, net.VALUE_RANK, net.HEADS)
    # A wider head has a smaller softmax scale.
    sharpness = ((CONTENT_WIDTH + net.ROPE_WIDTH) / (net.CONTENT_RANK + net.ROPE_WIDTH)) ** 0.5

    def by_head(name: str) -> list[Tensor]:
        heads = attention[name].unflatten(0, (net.HEADS, -1))
        return list(heads.tensor_split([net.CONTENT_RANK], 1))

    queries, rotary_queries = by_head("q_b_proj.weight")
    keys, values = by_head("kv_b_proj.weight")
    down, rotary_key = attention["kv_a_proj_with_mqa.weight"].tensor_split([net.HIDDEN])
    up = torch.cat([content @ keys, value @ values], 1).flatten(0, 1)
    return {
        "q_b_proj.weight": sharpness
        * torch.cat([content @ queries, rotary_queries], 1).flatten(0, 1),
        "kv_a_proj_with_mqa.weight": torch.cat([gain * latent @ down, rotary_key]),
        "kv_a_layernorm.weight": torch.ones(LATENT_WIDTH),
        "kv_b_proj.weight": up @ latent.T / gain,
        "o_proj.weight": attention["o_proj.weight"] @ torch.block_diag(*value).T,
    }


def full_tensors(trained: dict[str, Tensor]) -> dict[str, Tensor]:
    torch.manual_seed(0)
    tensors = {}
    for name, tensor in trained.items():
        renamed = name.replace("draft_layer", f"layers.{net.LAYERS}")
        tensors[renamed if name == "lm_head.weight" else f"model.{renamed}"] = tensor
    for layer in range(net.LAYERS + 1):
        prefix = f"model.layers.{layer}.self_attn."
        attention = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        tensors |= {prefix + name: tensor for name, tensor in spread(attention).items()}
    return tensors


def encode(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The tensors that store one weight."""
    if tensor.ndim == 1:
        return {name: tensor}
    if name.split(".")[-2] in _NEVER_FP8:
        return {name: tensor.bfloat16()}
    largest = torch.nn.functional.max_pool2d(tensor.abs()[None], FP8_BLOCK, ceil_mode=True)[0]
    scales = (largest / FP8_MAX).log2().ceil().exp2()
    each = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
    codes = (tensor / each[: tensor.shape[0], : tensor.shape[1]]).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}


def make_config(vocab_size: int) -> dict[str, object]:
    return {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "vocab_size": vocab_size,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "tie_word_embeddings": False,
        "hidden_size": net.HIDDEN,
        "num_hidden_layers": net.LAYERS,
        "num_nextn_predict_layers": 1,
        "rms_norm_eps": net.EPSILON,
        "max_position_embeddings": MAX_POSITIONS,
        "rope_theta": net.ROPE_THETA,
        "num_attention_heads": net.HEADS,
        "num_key_value_heads": net.HEADS,
        "q_lora_rank": net.HIDDEN,
        "kv_lora_rank": LATENT_WIDTH,
        "qk_nope_head_dim": CONTENT_WIDTH,
        "qk_rope_head_dim": net.ROPE_WIDTH,
        "v_head_dim": VALUE_WIDTH,
        "index_n_heads": net.INDEX_HEADS,
        "index_head_dim": net.INDEX_WIDTH,
        "index_topk": net.INDEX_TOPK,
        "first_k_dense_replace": 1,
        "intermediate_size": net.DENSE_WIDTH,
        "moe_intermediate_size": net.EXPERT_WIDTH,
        "n_routed_experts": net.EXPERTS,
        "n_shared_experts": net.SHARED_EXPERTS,
        "num_experts_per_tok": net.EXPERTS_PER_TOKEN,
        "n_group": net.GROUPS,
        "topk_group": net.GROUPS_KEPT,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "torch_dtype": "bfloat16",
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "scale_fmt": "ue8m0",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
        },
    }


def export(state_file: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stored: dict[str, Tensor] = {}
    for name, tensor in full_tensors(torch.load(state_file)["network"]).items():
        stored |= encode(name, tensor.contiguous())
    save_file(stored, folder / "model.safetensors", {"format": "pt"})

    tokenizer = build_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    documents = {
        "config.json": make_config(tokenizer.get_vocab_size()),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": tags.BOS,
            "eos_token": tags.EOS,
            "add_bos_token": True,
            "chat_template_kwargs": {"thinking": True},
        },
    }
    for name, document in documents.items():
        text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
        (folder / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("state", type=Path, help="the file that train.py wrote")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    export(arguments.state, arguments.folder)
