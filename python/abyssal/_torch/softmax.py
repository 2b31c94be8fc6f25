"""A weighted mean of values that arrive in pieces."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

_LEAST = -1e30  # Finite, so that a piece with no visible key adds nothing.


@dataclass
class Softmax:
    """For each query, along the last axis."""

    largest: torch.Tensor  # Score. Each weight is exp(score - largest).
    total: torch.Tensor  # Of the weights.
    sums: torch.Tensor  # Of the weighted values.

    @staticmethod
    def empty(queries: torch.Tensor, width: int) -> "Softmax":
        largest = queries.new_full((*queries.shape[:-1], 1), _LEAST)
        sums = queries.new_zeros((*queries.shape[:-1], width))
        return Softmax(largest, torch.zeros_like(largest), sums)

    @staticmethod
    def of(scores: torch.Tensor, values: torch.Tensor) -> "Softmax":
        largest = scores.amax(-1, keepdim=True).clamp(min=_LEAST)
        weights = (scores - largest).exp_()
        return Softmax(largest, weights.sum(-1, keepdim=True), weights @ values)

    @staticmethod
    def concatenate(pieces: Iterable["Softmax"]) -> "Softmax":
        """Different queries, along the first axis."""
        fields = [(each.largest, each.total, each.sums) for each in pieces]
        return Softmax(*map(torch.cat, zip(*fields, strict=True)))

    def map(self, reshape: Callable[[torch.Tensor], torch.Tensor]) -> "Softmax":
        return Softmax(reshape(self.largest), reshape(self.total), reshape(self.sums))

    def add(self, scores: torch.Tensor, values: torch.Tensor) -> None:
        self._raise_to(scores.amax(-1, keepdim=True))
        weights = (scores - self.largest).exp_()
        self.total += weights.sum(-1, keepdim=True)
        self.sums += weights @ values

    def add_by_owner(
        self, scores: torch.Tensor, values: torch.Tensor, owners: torch.Tensor
    ) -> None:
        """Along the first of four axes lie tiles, each of which belongs to one of the batch."""
        # Not `scatter_reduce`, which torch_npu runs on the host.
        is_own = torch.arange(len(self.largest), device=owners.device)[:, None] == owners
        by_owner = torch.where(is_own[..., None, None], scores.amax(-1), -torch.inf)
        self._raise_to(by_owner.amax(1)[..., None])
        weights = (scores - self.largest.index_select(0, owners)).exp_()
        self.total.index_add_(0, owners, weights.sum(-1, keepdim=True))
        self.sums.index_add_(0, owners, weights @ values)

    def merge(self, other: "Softmax") -> None:
        """The same queries over other keys."""
        self._raise_to(other.largest)
        factor = (other.largest - self.largest).exp_()
        self.total.addcmul_(other.total, factor)
        self.sums.addcmul_(other.sums, factor)

    def mean(self, sinks: torch.Tensor | None = None) -> torch.Tensor:
        """A sink is the score of one more key, whose value is zero."""
        total = self.total if sinks is None else self.total + (sinks - self.largest).exp_()
        return self.sums / total

    def max_and_lse(self) -> torch.Tensor:
        return torch.cat([self.largest, self.largest + self.total.log()], -1)

    def _raise_to(self, scores: torch.Tensor) -> None:
        largest = torch.maximum(self.largest, scores)
        factor = (self.largest - largest).exp_()
        self.largest = largest
        self.total *= factor
        self.sums *= factor
