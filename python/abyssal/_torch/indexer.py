"""The lightning indexer's scores, and an exact top-k that takes them a block at a time."""

import torch

from abyssal._torch.cache import Cache
from abyssal._torch.sight import Block, Sight
from abyssal._torch.top_k import compact, places_of_best


def score(
    cache: Cache, sight: Sight, block: Block, queries: torch.Tensor, head_weights: torch.Tensor
) -> torch.Tensor:
    """[sequences, queries, keys], from queries of [sequences, queries, heads, width]."""
    keys = cache.main.read(block.runs, sight.run)[:, 0]
    products = (queries.flatten(1, 2) @ keys.mT).relu_().unflatten(1, (queries.shape[1], -1))
    return (head_weights[:, :, None] @ products)[:, :, 0]


def select(
    cache: Cache, sight: Sight, queries: torch.Tensor, head_weights: torch.Tensor, top_k: int
) -> torch.Tensor:
    """The best positions in rising order, and then -1 for a row that has fewer."""
    best = queries.new_full((*sight.shape, top_k), -torch.inf)
    chosen = torch.full_like(best, -1, dtype=torch.int32)
    for block in sight.blocks:
        # A NaN ranks first, and nothing that is visible ranks with what is not.
        scores = score(cache, sight, block, queries, head_weights).nan_to_num(torch.inf)
        scores = torch.cat(
            (best, scores.masked_fill_(block.positions >= sight.visible, -torch.inf)), -1
        )
        positions = torch.cat((chosen, block.positions.int().expand(*sight.shape, -1)), -1)
        places = places_of_best(scores, top_k)
        best = compact(scores, places, top_k, -torch.inf)
        chosen = compact(positions, places, top_k, -1)
    return chosen
