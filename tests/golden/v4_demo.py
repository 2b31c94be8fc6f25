"""Runs DeepSeek's own `inference/model.py` of V4-Flash-0731 on a CPU, in float32 throughout."""

import dataclasses
import importlib.util
import sys
from types import SimpleNamespace

import torch

# Its names for keys of the config. The others are the same.
NAMES = {
    "hidden_size": "dim",
    "moe_intermediate_size": "moe_inter_dim",
    "num_hidden_layers": "n_layers",
    "num_hash_layers": "n_hash_layers",
    "num_attention_heads": "n_heads",
    "num_experts_per_tok": "n_activated_experts",
    "scoring_func": "score_func",
    "routed_scaling_factor": "route_scale",
    "qk_rope_head_dim": "rope_head_dim",
    "rms_norm_eps": "norm_eps",
    "sliding_window": "window_size",
    "original_max_position_embeddings": "original_seq_len",
    "factor": "rope_factor",
}


def sparse_attention(queries, records, sinks, chosen, scale):
    """For one sequence. A choice of -1 stands for none."""
    seen = records[0, chosen[0].long()]
    scores = (queries[0] @ seen.mT * scale).masked_fill(chosen[0, :, None] < 0, -torch.inf)
    total = torch.logaddexp(scores.logsumexp(-1), sinks)
    return ((scores - total[..., None]).exp() @ seen)[None]


def stream_weights(mixes, scale, base, streams, iterations, epsilon):
    sizes = [streams, streams, streams**2]
    read, write, mix = (mixes * scale.repeat_interleave(torch.tensor(sizes)) + base).split(
        sizes, -1
    )
    mix = mix.unflatten(-1, (streams, streams)).softmax(-1) + epsilon
    for axis in [-2] + [-1, -2] * (iterations - 1):
        mix = mix / (mix.sum(axis, keepdim=True) + epsilon)
    return read.sigmoid() + epsilon, 2 * write.sigmoid(), mix


def import_demo(folder):
    sys.modules["kernel"] = SimpleNamespace(
        act_quant=lambda *_: None,  # These two round in place.
        fp4_act_quant=lambda *_: None,
        fp8_gemm=None,
        fp4_gemm=None,
        sparse_attn=sparse_attention,
        hc_split_sinkhorn=stream_weights,
    )
    spec = importlib.util.spec_from_file_location("demo", folder / "model.py")
    demo = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(demo)
    demo.rotate_activation = lambda values: values  # Orthogonal, so it matters only to rounding.
    return demo


def load(folder, checkpoint):
    demo, plain = import_demo(folder), checkpoint.dequantized(draft_layer=True)
    config = plain.config | plain.config["rope_scaling"]
    arguments = {NAMES.get(key, key): value for key, value in config.items()} | {
        "n_mtp_layers": len(config["compress_ratios"]) - config["num_hidden_layers"],
        "max_batch_size": 1,
        "max_seq_len": 2 * checkpoint.variant.tokens,
        "temperature": 0,
        "dtype": "bf16",
        "expert_dtype": None,
    }
    known = {field.name for field in dataclasses.fields(demo.ModelArgs)} & arguments.keys()
    model = demo.Transformer(demo.ModelArgs(**{key: arguments[key] for key in known})).float()
    tensors = {name: torch.tensor(tensor.data) for name, tensor in plain.tensors.items()}
    for stage in range(len(model.mtp)):
        tensors |= {
            f"mtp.{stage}.{name}": tensors[name] for name in ("embed.weight", "head.weight")
        }
    model.load_state_dict(tensors)
    return model


def run(model, tokens):
    """The logits at every position, and the states that the drafter reads."""
    normed = []
    with model.norm.register_forward_hook(lambda _, __, output: normed.append(output)):
        *_, states = model(torch.tensor([tokens]))
    return model.head(normed[0], full_logits=True)[0], states


def draft(model, states, token):
    """The logits and confidences of a block. `states` are those of all tokens before `token`."""
    newest = torch.tensor([token])
    model.forward_spec(newest, states[:, :-1])  # This only fills the windows.
    _, logits, confidences = model.forward_spec(newest, states[:, -1:], states.shape[1] - 1)
    return logits[0], confidences[0]
