"""Writes DSpark's golden logits: `python tests/golden/generate_dspark.py FOLDER`.

FOLDER is `inference` from the repository of DeepSeek-V4-Flash-0731, which is V4's oracle. V4.1's is
nemo-automodel. Run generate_v41.py first; this script needs the same packages.
"""

import argparse
from functools import partial
from pathlib import Path

import generate_v41
import numpy as np
import torch
import v4_demo
from clear_choices import LEAST_MARGIN, RowMargins, clear_sequence, leads
from generate import kept_positions
from nemo_automodel.components.models.deepseek_v41 import dspark

import checkpoints
import golden
from v4_tensors import is_v41
from variants import DSPARK_VARIANTS


def run_v41(model, tokens):
    """The logits at every position, and the states that the drafter reads."""
    means = []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: means.append(inputs[0].mean(2)))
        for module in model.get_dspark_target_feature_modules(
            model.config.text_config.dspark_target_layer_ids
        )
    ]
    logits = generate_v41.logits_of(model, tokens)
    for hook in hooks:
        hook.remove()
    return logits, torch.cat(means, -1)


def draft_v41(drafter, states, token):
    """nemo-automodel only trains its drafter, so the greedy chain is made here."""
    config, last = drafter.config, drafter.mtp[-1]
    length, collapsed = states.shape[1], []
    anchor = torch.tensor([[length]])
    rows = [token] + [config.dspark_noise_token_id] * (config.dspark_block_size - 1)
    mask = drafter.build_attention_mask(anchor, torch.tensor([[True]]), length, torch.float32)
    with last.norm.register_forward_pre_hook(lambda _, inputs: collapsed.extend(inputs[0][0])):
        output = dspark.DeepseekV41DSparkBackbone.forward(
            drafter,
            drafter.embed_tokens(torch.tensor([rows])),
            states,
            position_ids=drafter.build_position_ids(anchor, length),
            attention_mask=mask,
        )
    logits, confidences = drafter.compute_logits(output.normalized_hidden_states[0]), []
    previous = torch.tensor(token)
    for row, state in zip(logits, collapsed, strict=True):
        bias, embedded = last.markov_head(previous)
        row += bias
        # The state before the norm, as in DeepSeek's code and vLLM. nemo-automodel takes it after.
        confidences.append(last.confidence_head(state, embedded))
        previous = row.argmax()
    return logits, torch.stack(confidences)


def oracle(checkpoint, demo_folder):
    """Functions that run the model and its drafter."""
    if not is_v41(checkpoint.config):
        model = v4_demo.load(demo_folder, checkpoint)
        return partial(v4_demo.run, model), partial(v4_demo.draft, model)
    config, _, tensors = generate_v41.read_files(checkpoint)
    drafter = dspark.DeepseekV41DSparkModel(
        config.text_config, generate_v41.BACKEND, num_anchors=1, enable_confidence_head=True
    )
    return (
        partial(run_v41, generate_v41.load_oracle(checkpoint)),
        partial(draft_v41, generate_v41.fill(drafter, tensors)),
    )


def write_main_logits(name, checkpoint, run):
    tokens, margin = clear_sequence(lambda tokens: run(tokens)[0], checkpoint.variant)
    positions = kept_positions(len(tokens))
    logits = run(tokens)[0].numpy()[positions]
    golden.Golden(tokens, positions, logits, golden.weights_digest(checkpoint)).save(name)
    print(f"{name}: least margin {margin:.1e}")


def blocks(name, run, draft):
    tokens = golden.load(name).tokens
    _, states = run(tokens)
    with RowMargins() as rows:
        drafted = [draft(states[:, : end - 1], tokens[end - 1]) for end in golden.DSPARK_LENGTHS]
    logits, confidences = map(torch.stack, zip(*drafted, strict=True))
    margin = min(rows.margins.min(), leads(logits.flatten(0, 1)).min())
    if margin < LEAST_MARGIN:
        raise SystemExit(f"{name}: a draft hangs on a margin of {margin:.1e}; change its seed")
    print(f"{name}: least margin of a draft {margin:.1e}")
    return {f"{name} logits": logits.numpy(), f"{name} confidences": confidences.numpy()}


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    demo_folder, records = parser.parse_args().folder, {}
    torch.set_num_threads(1)
    for name in golden.DSPARK_DRAFTING_VARIANTS:
        checkpoint = checkpoints.build(name)
        run, draft = oracle(checkpoint, demo_folder)
        if name in DSPARK_VARIANTS:
            write_main_logits(name, checkpoint, run)
        records |= blocks(name, run, draft)
    np.savez(golden.DSPARK_FILE, **records)


if __name__ == "__main__":
    with torch.compiler.set_stance("force_eager"):
        main()
