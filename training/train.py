"""Trains the demonstration model. Run it again with the same state file, and it goes on.

As in DeepSeek's recipe, attention starts dense, the indexer learns to imitate it, and then the
model learns to live with the indexer's choice.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from batches import IGNORED, draw_batch
from muon import Muon
from network import Network, Pass
from vocabulary import build_tokenizer

STEPS = 3600
INDEXER_FROM = 2000
SPARSE_FROM = 2200  # The draft layer joins here too.
WARMUP_STEPS = 50
DECAY_FROM = 1500
TOKENS_PER_STEP = 2000
MOST_FILLER = 30  # Sentences between a code and the question for it.
FILLER_GROWS = range(900, 2000)
MATRIX_RATE = 0.01
OTHER_RATE = 0.004
DRAFT_WEIGHT = 0.3
SAVE_EVERY = 50


def make_optimizers(network: Network) -> list[torch.optim.Optimizer]:
    def is_inner_matrix(parameter: Tensor) -> bool:
        is_table = parameter is network.embed_tokens.weight or parameter is network.lm_head.weight
        return parameter.ndim == 2 and min(parameter.shape) >= 64 and not is_table

    matrices = [parameter for parameter in network.parameters() if is_inner_matrix(parameter)]
    others = [parameter for parameter in network.parameters() if not is_inner_matrix(parameter)]
    return [
        Muon(matrices, MATRIX_RATE, weight_decay=0.05),
        torch.optim.AdamW(others, OTHER_RATE, betas=(0.9, 0.98), weight_decay=0.01, fused=True),
    ]


def prediction_loss(network: Network, state: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The mean loss of the wanted tokens, and where the likeliest token is a wrong one."""
    wanted = targets != IGNORED
    logits = network.lm_head(state[wanted])
    wrong = wanted.masked_scatter(wanted, logits.argmax(1) != targets[wanted])
    return functional.cross_entropy(logits, targets[wanted]), wrong


def learn(network: Network, step: Pass) -> dict[str, float]:
    """Leaves the gradients of one batch, and returns figures for the log."""
    batch = step.batch
    state = network(step)
    loss, wrong = prediction_loss(network, state, batch.targets)
    failed = [bool(part.any()) for part in wrong.split(batch.lengths)]
    figures = {"loss": loss.item(), "exact replies": 1 - sum(failed) / len(failed)}
    if step.sparse:
        drafted = network.draft(batch.following, state, step)
        draft_loss, _ = prediction_loss(network, drafted, batch.draft_targets)
        loss = loss + DRAFT_WEIGHT * draft_loss
        figures["draft loss"] = draft_loss.item()
    if step.trains_indexer:
        indexer_loss = torch.stack(step.indexer_losses).sum() / len(batch.tokens)
        loss = loss + indexer_loss
        figures["indexer loss"] = indexer_loss.item()
    torch.autograd.backward(loss)
    # Apart from the indexers, whose larger gradients would otherwise set the length of the step.
    torch.nn.utils.clip_grad_norm_(
        [parameter for name, parameter in network.named_parameters() if "indexer" not in name], 1.0
    )
    return figures


def train(state_file: Path) -> None:
    torch.manual_seed(0)
    tokenizer = build_tokenizer()
    network = Network(tokenizer.get_vocab_size())
    optimizers = make_optimizers(network)
    done = 0
    if state_file.exists():
        saved = torch.load(state_file)
        done = saved["steps"]
        network.load_state_dict(saved["network"])
        for optimizer, optimizer_state in zip(optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)

    history: dict[str, list[float]] = defaultdict(list)
    started = time.process_time()
    for number in range(done + 1, STEPS + 1):
        grown = min(max((number - FILLER_GROWS.start) / len(FILLER_GROWS), 0), 1)
        filler = 1 + round(grown * (MOST_FILLER - 1))
        batch = draw_batch(tokenizer, number, TOKENS_PER_STEP, filler, jumps=0.4 * grown)
        step = Pass(batch, trains_indexer=number > INDEXER_FROM, sparse=number > SPARSE_FROM)
        for name, figure in learn(network, step).items():
            history[name].append(figure)

        share = min(number / WARMUP_STEPS, 1, (STEPS + 1 - number) / (STEPS - DECAY_FROM))
        for optimizer, rate in zip(optimizers, (MATRIX_RATE, OTHER_RATE), strict=True):
            optimizer.param_groups[0]["lr"] = share * rate
            optimizer.step()
            optimizer.zero_grad()

        if number % SAVE_EVERY == 0:
            saved = {
                "steps": number,
                "network": network.state_dict(),
                "optimizers": [optimizer.state_dict() for optimizer in optimizers],
            }
            torch.save(saved, state_file.with_suffix(".part"))
            state_file.with_suffix(".part").replace(state_file)
            means = (f"{name} {sum(values) / len(values):.4f}" for name, values in history.items())
            seconds = time.process_time() - started
            print(f"step {number}", *means, f"{seconds:.0f} s of CPU", sep=", ", flush=True)
            history.clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("state", type=Path, help="the file that holds the progress")
    torch.set_flush_denormal(True)  # Peaked attention makes many, and they are slow.
    train(parser.parse_args().state)
