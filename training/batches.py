"""Conversations as tensors: sequences laid end to end, with no padding."""

import random
from dataclasses import dataclass

import tokenizers
import torch

from abyssal._text import tags
from tasks import Conversation, Tasks
from vocabulary import render

IGNORED = -100
_LONGEST_JUMP = 3500


@dataclass
class Batch:
    tokens: torch.Tensor
    positions: torch.Tensor
    lengths: list[int]
    following: torch.Tensor
    """The token after each, which the draft layer reads."""
    targets: torch.Tensor
    """The same where the assistant wrote it, and otherwise IGNORED."""
    draft_targets: torch.Tensor
    """The target after that."""


def draw_batch(
    tokenizer: tokenizers.Tokenizer, seed: int, size: int, filler: int, jumps: float
) -> Batch:
    """About `size` tokens. A share `jumps` of the sequences skip positions between sentences."""
    tasks, chance = Tasks(seed), random.Random(seed)
    breaks = {tokenizer.token_to_id(tags.USER), tokenizer.token_to_id(".Ġ")}
    tokens: list[int] = []
    positions: list[int] = []
    targets: list[int] = []
    lengths = []
    while len(tokens) < size:
        ids, wanted = _encode(tokenizer, tasks.mixed(filler))
        # A jump shows the model long distances at the price of short ones.
        start = chance.choice([at for at, token in enumerate(ids) if token in breaks])
        jump = round(_LONGEST_JUMP ** chance.random()) if chance.random() < jumps else 0
        tokens += ids
        positions += [at + jump * (at >= start) for at in range(len(ids))]
        targets += wanted
        lengths.append(len(ids))
    ids_tensor, wanted_tensor = torch.tensor(tokens), torch.tensor(targets)
    # Shifts cross into the next sequence only where its first two tokens, never wanted, stand.
    following, next_wanted = ids_tensor.roll(-1), wanted_tensor.roll(-1)
    return Batch(
        ids_tensor, torch.tensor(positions), lengths, following, next_wanted, next_wanted.roll(-1)
    )


def _encode(
    tokenizer: tokenizers.Tokenizer, conversation: Conversation
) -> tuple[list[int], list[int]]:
    """The tokens, and the same with IGNORED for all but the replies that are to be learned."""
    ids = tokenizer.encode(render(conversation)).ids
    user, eos = (tokenizer.token_to_id(tag) for tag in (tags.USER, tags.EOS))
    openings = {tokenizer.token_to_id(tag) for tag in (tags.THINK, tags.END_THINK)}
    start = [at for at, token in enumerate(ids) if token == user][-conversation.lessons]
    wanted, replying = [IGNORED] * start, False
    for token in ids[start:]:
        wanted.append(token if replying else IGNORED)
        replying = token != eos and (replying or token in openings)
    return ids, wanted
