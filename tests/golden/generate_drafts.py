"""Writes the golden draft logits: `python tests/golden/generate_drafts.py`.

transformers drops a checkpoint's draft layer. So that layer is given to it as a model of one layer,
and runs over the whole sequence again for each draft, with no cache.
"""

import itertools

import numpy as np
import torch
import transformers
from generate import LEAST_MARGIN, ClosestChoice, load_oracle

import checkpoints
import golden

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


@torch.inference_mode()
def main():
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    records = {}
    for name in golden.DRAFTING_VARIANTS:
        checkpoint = checkpoints.build(name)
        model, drafter = load_oracle(checkpoint), draft_model(checkpoint)
        for seed in itertools.count():  # Until no choice hangs on rounding.
            tokens = checkpoints.random_tokens(max(golden.DRAFTED_LENGTHS), seed)
            with ClosestChoice() as closest:
                prefixes = (tokens[:length] for length in golden.DRAFTED_LENGTHS)
                logits = [draft_logits(checkpoint, model, drafter, each) for each in prefixes]
            if closest.margin >= LEAST_MARGIN:
                break
        records |= {f"{name} tokens": tokens, f"{name} logits": logits}
        print(f"{name}: least margin {closest.margin:.1e}")
    np.savez(golden.DRAFTS_FILE, **records)


if __name__ == "__main__":
    main()
