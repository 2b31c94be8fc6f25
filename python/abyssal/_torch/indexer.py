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


def rankable(scores: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """A NaN ranks first, and nothing that is visible ranks with what is not."""
    return scores.nan_to_num(torch.inf).masked_fill_(hidden, -torch.inf)


class Best:
    """For each row, the numbers of the `count` best so far in their order, and then -1."""

    def __init__(self, shape: tuple[int, ...], count: int, device: torch.device) -> None:
        self._scores = torch.full((*shape, count), -torch.inf, dtype=torch.float32, device=device)
        self.numbers = torch.full_like(self._scores, -1, dtype=torch.int32)

    def add(self, scores: torch.Tensor, numbers: torch.Tensor) -> None:
        count = self._scores.shape[-1]
        numbers = torch.cat((self.numbers, numbers.int().expand_as(scores)), -1)
        scores = torch.cat((self._scores, scores), -1)
        places = places_of_best(scores, count)
        self._scores = compact(scores, places, count, -torch.inf)
        self.numbers = compact(numbers, places, count, -1)


def select(
    cache: Cache, sight: Sight, queries: torch.Tensor, head_weights: torch.Tensor, top_k: int
) -> torch.Tensor:
    """The best positions in rising order, and then -1 for a row that has fewer."""
    best = Best(sight.shape, top_k, queries.device)
    for block in sight.blocks:
        scores = score(cache, sight, block, queries, head_weights)
        best.add(rankable(scores, block.positions >= sight.visible), block.positions)
    return best.numbers
