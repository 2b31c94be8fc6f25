"""Writes the golden draft logits: `python tests/golden/generate_drafts.py [VARIANT ...]`.

transformers drops a checkpoint's draft layer. So that layer is given to it as a model of one layer,
and runs over the whole sequence again for each draft, with no cache. The releases that it needs are
those of generate.py.
"""

import itertools

import numpy as np
import torch
import transformers
from generate import LEAST_MARGIN, ClosestChoice, chosen, load_oracle

import checkpoints
import golden
from v4_tensors import DRAFT_LAYER, is_v4

DRAFTS = 3


def draft_model(checkpoint):
    prefix = f"model.layers.{checkpoint.config['num_hidden_layers']}."
    tensors = {"model.norm.weight": checkpoint.tensors[f"{prefix}shared_head.norm.weight"]}
    for name, tensor in checkpoint.tensors.items():
        own = name.removeprefix(prefix)
        if own.startswith(("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")):
            tensors[f"model.layers.0.{own}"] = tensor
        elif name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = tensor
    config = checkpoint.config | {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "mlp_layer_types": ["sparse"],
    }
    if "indexer_types" in config:
        config["indexer_types"] = ["full"]
    return load_oracle(checkpoints.Checkpoint(checkpoint.variant, config, tensors))


def draft_logits(checkpoint, model, drafter, tokens):
    def weight(name):
        layer = checkpoint.config["num_hidden_layers"]
        return torch.tensor(checkpoint.tensors[f"model.layers.{layer}.{name}.weight"].floats())

    def normed(x, name):
        epsilon = checkpoint.config["rms_norm_eps"]
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weight(name), epsilon)

    states = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
    following, rows = tokens[1:], []
    for _ in range(DRAFTS):
        embedded = model.model.embed_tokens(torch.tensor(following))
        joined = torch.cat([normed(embedded, "enorm"), normed(states, "hnorm")], -1)
        inputs = joined @ weight("eh_proj").T
        state = drafter.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0, -1]
        rows.append(model.lm_head(state))
        states = torch.cat([states, state[None]])
        following = [*following, torch.topk(rows[-1], 1).indices.item()]
    return torch.stack(rows).numpy()


def v4_draft_model(checkpoint):
    plain = checkpoint.dequantized(draft_layer=True)
    tensors = {name: plain.tensors[name] for name in ("embed.weight", "head.weight")}
    for name, tensor in plain.tensors.items():
        own = name.removeprefix(DRAFT_LAYER)
        if own != name and own.startswith(("attn", "ffn", "hc_attn", "hc_ffn")):
            tensors[f"layers.0.{own}"] = tensor
        elif own != name and own.startswith(("hc_head", "norm")):
            tensors[own] = tensor
    config = plain.config | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
    return load_oracle(checkpoints.Checkpoint(plain.variant, config, tensors))


def run_v4(model, tokens, first_streams=None):
    """The logits, and the streams [tokens, streams, hidden] that the last layer leaves."""
    last, body = [], model.model

    def replace_streams(_, arguments):
        return arguments if first_streams is None else (first_streams[None], *arguments[1:])

    with (
        body.layers[0].register_forward_pre_hook(replace_streams),
        body.hc_head.register_forward_pre_hook(lambda _, arguments: last.extend(arguments[0])),
    ):
        return model(torch.tensor([tokens]), use_cache=False).logits[0], last[0]


def v4_draft_logits(checkpoint, model, drafter, tokens):
    weights = checkpoint.dequantized(draft_layer=True).tensors

    def projected(x, letter):
        norm, matrix = (
            torch.tensor(weights[f"{DRAFT_LAYER}{letter}{name}.weight"].data)
            for name in ("norm", "_proj")
        )
        epsilon = checkpoint.config["rms_norm_eps"]
        return torch.nn.functional.rms_norm(x, x.shape[-1:], norm, epsilon) @ matrix.T

    _, streams = run_v4(model, tokens[:-1])
    following, rows = tokens[1:], []
    for _ in range(DRAFTS):
        embedded = model.model.embed_tokens(torch.tensor(following))
        inputs = projected(embedded, "e")[:, None] + projected(streams, "h")
        logits, own_streams = run_v4(drafter, following, inputs)
        rows.append(logits[-1])
        streams = torch.cat([streams, own_streams[-1:]])
        following = [*following, torch.topk(rows[-1], 1).indices.item()]
    return torch.stack(rows).numpy()


@torch.inference_mode()
def main():
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    records = dict(np.load(golden.DRAFTS_FILE)) if golden.DRAFTS_FILE.exists() else {}
    for name in chosen(golden.DRAFTING_VARIANTS):
        checkpoint = checkpoints.build(name)
        v4 = is_v4(checkpoint.config)
        make, run = (v4_draft_model, v4_draft_logits) if v4 else (draft_model, draft_logits)
        model, drafter = load_oracle(checkpoint), make(checkpoint)
        for seed in itertools.count():  # Until no choice hangs on rounding.
            tokens = checkpoints.random_tokens(max(golden.DRAFTED_LENGTHS), seed)
            with ClosestChoice() as closest:
                prefixes = (tokens[:length] for length in golden.DRAFTED_LENGTHS)
                logits = [run(checkpoint, model, drafter, each) for each in prefixes]
            if closest.margin >= LEAST_MARGIN:
                break
        records |= {f"{name} tokens": tokens, f"{name} logits": logits}
        print(f"{name}: least margin {closest.margin:.1e}")
    np.savez(golden.DRAFTS_FILE, **records)


if __name__ == "__main__":
    main()
