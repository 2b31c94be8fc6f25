"""Selection in two levels: a layer chooses blocks of keys, and later ones select within those.

Queries are [sequences, queries, heads, width], and a block has `size` keys.
"""

import math

import torch
from torch import Tensor

from abyssal._torch.cache import Cache
from abyssal._torch.indexer import Best, rankable, score
from abyssal._torch.memory import PIECE
from abyssal._torch.sight import Sight


def choose(
    cache: Cache,
    sight: Sight,
    queries: Tensor,
    head_weights: Tensor,
    top_k: int,
    count: int,
    size: int,
) -> tuple[Tensor, Tensor]:
    """The best positions among all, and `count` blocks, of which the newest comes last."""
    newest = (sight.visible - 1) // size
    keys, blocks = (Best(sight.shape, each, queries.device) for each in (top_k, count - 1))
    before = queries.new_zeros(*sight.shape, size)  # A block may begin in an earlier piece.
    for piece in sight.blocks:
        own = score(cache, sight, piece, queries, head_weights)
        own = rankable(own, piece.positions >= sight.visible)
        keys.add(own, piece.positions)
        if count > 1:
            scores = torch.cat((before, own), -1)
            peaks, numbers = _peaks(scores, piece.positions[:1], size)
            blocks.add(peaks.masked_fill_(numbers >= newest, -torch.inf), numbers)
            before = scores[..., -size:]
    return keys.numbers, torch.cat((blocks.numbers, newest.int()), -1)


def _peaks(scores: Tensor, first: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The best score and the number of each block that ends at position `first` or later.

    `scores` start `size` keys before that. A block that goes on past them gets -inf.
    """
    width = scores.shape[-1]
    count = (width - 1) // size
    members = torch.arange(size, size + count * size, device=scores.device) - first % size
    peaks = scores.index_select(-1, members.clamp(max=width - 1)).unflatten(-1, (count, size))
    is_open = members[size - 1 :: size] >= width
    numbers = first // size + torch.arange(count, device=scores.device)
    return peaks.amax(-1).masked_fill_(is_open, -torch.inf), numbers


def select_among(
    cache: Cache,
    sight: Sight,
    queries: Tensor,
    head_weights: Tensor,
    top_k: int,
    blocks: Tensor,
    size: int,
) -> Tensor:
    """The best positions within each row's `blocks`. It costs the same at any depth."""
    count, device = blocks.shape[-1], blocks.device
    has_no_list = sight.visible <= count * size
    blocks = torch.where(has_no_list, torch.arange(count, device=device), blocks.long())
    positions = (blocks[..., None] * size + torch.arange(size, device=device)).flatten(2)
    run = math.gcd(size, sight.run)
    # The blocks of a short row, or of a rehearsal, may lie outside the table.
    starts = positions[..., ::run].clamp(0, sight.table.shape[1] * sight.run - run)
    by_row = (each.flatten(0, 1) for each in (sight.slots_of(starts) // run, queries, head_weights))

    def score_rows(runs: Tensor, heads: Tensor, weights: Tensor) -> Tensor:
        keys = cache.main.read(runs, run)[:, 0]  # [rows, keys, width]
        return weights[:, None] @ (heads @ keys.mT).relu_()

    step = max(PIECE // (count * size * queries.shape[-1]), 1)
    scores = torch.cat(list(map(score_rows, *(each.split(step) for each in by_row))))
    best = Best(sight.shape, top_k, device)
    best.add(rankable(scores.view_as(positions), positions >= sight.visible), positions)
    return best.numbers
