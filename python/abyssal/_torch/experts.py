"""MLPs, and experts whose work has a fixed shape whatever the routing."""

import math
from typing import TypeAlias

import torch
from torch.nn import functional

from abyssal._torch.memory import PIECE
from abyssal._torch.weights import Weights, stack

Mlp: TypeAlias = tuple[Weights, Weights, Weights, float]  # Gate, up, down, and SwiGLU's limit.


def swiglu(gate: torch.Tensor, up: torch.Tensor, limit: float) -> torch.Tensor:
    if math.isfinite(limit):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return functional.silu(gate) * up


def run_mlp(x: torch.Tensor, mlp: Mlp) -> torch.Tensor:
    gate, up, down, limit = mlp
    return down.multiply(swiglu(gate.multiply(x), up.multiply(x), limit))


class _Stack:
    """One of the three matrices of every expert."""

    def __init__(self, experts: list[Weights]) -> None:
        self._weights = whole = stack(experts)
        self.size: int = whole.codes.shape[1] * whole.columns
        # A product is a weighted sum of columns, which `embedding_bag` reads where they lie.
        self._in_place = whole.codes.dtype == whole.dtype
        if self._in_place:
            whole.codes = whole.codes.mT.contiguous()

    def multiply(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        """[tiles, rows, columns], each tile by its own expert."""
        whole = self._weights
        if not self._in_place:
            return whole.map(lambda tensor: tensor.index_select(0, experts)).multiply(x)
        x = x.to(whole.dtype)
        if x.shape[1] > 1 or x.device.type != "cpu":  # Gaudi may run `embedding_bag` on the host.
            return torch.bmm(x, whole.codes.index_select(0, experts)).float()
        columns = experts[:, None] * whole.columns + torch.arange(whole.columns, device=x.device)
        table = whole.codes.flatten(0, 1)
        sums = functional.embedding_bag(columns, table, mode="sum", per_sample_weights=x[:, 0])
        return sums[:, None].float()


class Experts:
    """Choices are grouped into tiles of one expert each.

    Tiles are about twice as long as an expert's mean share, and there are as many as the worst
    routing could need. So the padded work is at most three times the real.
    """

    def __init__(self, experts: list[Mlp]) -> None:
        self._count = len(experts)
        *matrices, limits = zip(*experts, strict=True)
        self._gate, self._up, self._down = (_Stack(list(each)) for each in matrices)
        (self._limit,) = set(limits)

    def run(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`x` is [rows, hidden]. Choices that aren't from 0 to the count add nothing."""
        rows, choices = chosen.shape
        is_held = (chosen >= 0) & (chosen < self._count)
        experts = chosen.flatten().long().clamp(0, self._count - 1)
        sources = torch.arange(rows * choices, device=x.device) // choices
        tile = 2 * rows * choices // self._count
        if tile <= 2:
            terms = self._run_tiles(x.index_select(0, sources)[:, None], experts)
        else:
            places, owners = self._place(experts, tile)
            members = sources.new_zeros(len(owners) * tile).index_copy_(0, places, sources)
            tiles = x.index_select(0, members).unflatten(0, (-1, tile))
            terms = self._run_tiles(tiles, owners).flatten(0, 1).index_select(0, places)
        weighted = terms.view(rows, choices, -1) * weights[..., None]
        return weighted.masked_fill_(~is_held[..., None], 0).sum(1)

    def _place(self, experts: torch.Tensor, tile: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A counting sort: each choice's row among all the tiles', and each tile's expert."""
        numbers = torch.arange(self._count, device=experts.device)
        # In float32, since Ascend runs a `cumsum` of integers on its slow AI CPU.
        so_far = (experts[:, None] == numbers).float().cumsum(0)
        needed = ((so_far[-1] + (tile - 0.5)) / tile).floor()  # The half absorbs any rounding.
        ends = needed.cumsum(0)
        starts = ((ends - needed) * tile).index_select(0, experts)
        places = starts + so_far.gather(1, experts[:, None])[:, 0] - 1
        most = (len(experts) + self._count * (tile - 1)) // tile
        owners = (torch.arange(most, device=experts.device)[:, None] >= ends).sum(1)
        return places.long(), owners.clamp(max=self._count - 1)

    def _run_tiles(self, tiles: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        def run(x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
            gate, up = self._gate.multiply(x, experts), self._up.multiply(x, experts)
            return self._down.multiply(swiglu(gate, up, self._limit), experts)

        step = max(PIECE // self._gate.size, 1)
        return torch.cat(list(map(run, tiles.split(step), owners.split(step))))
