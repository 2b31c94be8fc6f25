"""An exact top-k whose ties go to the earliest, which `topk` doesn't promise.

It needs no stable sort, which Gaudi runs on the host. It counts in float32, exactly up to 2**24,
since Ascend runs a `cumsum` of integers on its slow AI CPU.
"""

import torch


def places_of_best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Numbers the `count` best of the last axis in their order. The rest, and -inf, get `count`."""
    cut = scores.topk(count, sorted=False).values.amin(-1, keepdim=True)
    above, level = scores > cut, (scores == cut) & (scores > -torch.inf)
    room = count - above.float().sum(-1, keepdim=True)
    kept = above | (level & (level.float().cumsum(-1) <= room))
    return (kept.float().cumsum(-1) - 1).masked_fill_(~kept, count).long()


def compact(values: torch.Tensor, places: torch.Tensor, count: int, fill: float) -> torch.Tensor:
    """Moves values to their places. They shouldn't be int64, whose scatter is slow on Ascend."""
    room = values.new_full((*values.shape[:-1], count + 1), fill)
    return room.scatter_(-1, places, values)[..., :count]
