"""Attention for one group of rows, in float32.

Queries are [sequences, queries, heads, width], in one part or two, and already scaled. With
`max_and_lse`, the result is each one's largest score and the log-sum-exp of its scores.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from abyssal._torch.cache import PAGE_TOKENS, Cache
from abyssal._torch.plan import Group
from abyssal._torch.weights import Weights

# From the two parts of some records, the parts of their keys, and their values.
_Reading: TypeAlias = Callable[
    [torch.Tensor, torch.Tensor], tuple[list[torch.Tensor], torch.Tensor]
]

_SPARSE_ROWS = 32  # Each has its own copy of its records.


class _Softmax:
    """A weighted mean of values that arrive in pieces, for queries of [batch, groups, count]."""

    def __init__(self, queries: torch.Tensor, width: int) -> None:
        # Finite, so that a piece with no visible key adds nothing.
        self._largest = queries.new_full((*queries.shape[:3], 1), -1e30)
        self._total = torch.zeros_like(self._largest)
        self._sums = queries.new_zeros((*queries.shape[:3], width))

    def add(self, scores: torch.Tensor, values: torch.Tensor) -> None:
        self._raise_to(torch.maximum(self._largest, scores.amax(-1, keepdim=True)))
        weights = (scores - self._largest).exp_()
        self._total += weights.sum(-1, keepdim=True)
        self._sums += weights @ values

    def add_by_owner(
        self, scores: torch.Tensor, values: torch.Tensor, owners: torch.Tensor
    ) -> None:
        """Along the first axis lie pages, each of which belongs to one of the batch."""
        # Not `scatter_reduce`, which torch_npu runs on the host.
        is_own = torch.arange(len(self._largest), device=owners.device)[:, None] == owners
        by_owner = torch.where(is_own[..., None, None], scores.amax(-1), -torch.inf)
        self._raise_to(torch.maximum(self._largest, by_owner.amax(1)[..., None]))
        weights = (scores - self._largest.index_select(0, owners)).exp_()
        self._total.index_add_(0, owners, weights.sum(-1, keepdim=True))
        self._sums.index_add_(0, owners, weights @ values)

    def result(self, max_and_lse: bool) -> torch.Tensor:
        if max_and_lse:
            return torch.cat([self._largest, self._largest + self._total.log()], -1)
        return self._sums / self._total

    def _raise_to(self, largest: torch.Tensor) -> None:
        factor = (self._largest - largest).exp_()
        self._largest = largest
        self._total *= factor
        self._sums *= factor


def _as_they_are(cache: Cache) -> _Reading:
    if cache.is_latent:
        return lambda latent, rotary: ([latent, rotary], latent)
    return lambda key, value: ([key], value)


def _value_width(cache: Cache) -> int:
    return cache.spec.first_width if cache.is_latent else cache.spec.second_width


def _read(
    cache: Cache, indices: torch.Tensor, run: int, unused: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Unused slots, [batch, keys], may hold NaN, which no weight of zero would cancel."""
    mask = unused[:, None, :, None]
    first, second = cache.read(indices, run)
    return first.masked_fill_(mask, 0), second.masked_fill_(mask, 0)


def _scores(queries: Sequence[torch.Tensor], keys: Sequence[torch.Tensor]) -> torch.Tensor:
    scores = queries[0] @ keys[0].mT
    return scores.add_(queries[1] @ keys[1].mT) if len(keys) > 1 else scores


def _by_group(queries: torch.Tensor, groups: int) -> torch.Tensor:
    """[sequences, groups, queries * heads of a group, width]."""
    return queries.unflatten(2, (groups, -1)).transpose(1, 2).flatten(2, 3)


def attend(
    cache: Cache, group: Group, queries: Sequence[torch.Tensor], max_and_lse: bool = False
) -> torch.Tensor:
    if group.is_prompt:
        reading, width = _as_they_are(cache), _value_width(cache)
        return _attend_prompt(cache, group, queries, cache.spec.groups, reading, width, max_and_lse)
    return _attend_pages(cache, group, queries, max_and_lse)


def attend_expanded(
    cache: Cache, group: Group, queries: Sequence[torch.Tensor], key_up: Weights, value_up: Weights
) -> torch.Tensor:
    to_keys, to_values = (each.values(torch.float32).mT for each in (key_up, value_up))

    def expand(
        latent: torch.Tensor, rotary: torch.Tensor
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        return [latent @ to_keys, rotary], latent @ to_values

    return _attend_prompt(cache, group, queries, len(to_keys), expand, to_values.shape[-1])


def _attend_prompt(
    cache: Cache,
    group: Group,
    queries: Sequence[torch.Tensor],
    groups: int,
    reading: _Reading,
    width: int,
    max_and_lse: bool = False,
) -> torch.Tensor:
    rows = group.shape[1]
    queries = [_by_group(part, groups) for part in queries]
    softmax = _Softmax(queries[0], width)
    for pages, positions in group.blocks:
        hidden = positions >= group.visible  # [1, rows, keys]
        keys, values = reading(*_read(cache, pages, PAGE_TOKENS, hidden.all(1)))
        scores = _scores(queries, keys)
        scores.unflatten(2, (rows, -1)).masked_fill_(hidden[:, None, :, None], -torch.inf)
        softmax.add(scores, values)
    return softmax.result(max_and_lse).unflatten(2, (rows, -1)).transpose(1, 2).flatten(2, 3)


def _attend_pages(
    cache: Cache, group: Group, queries: Sequence[torch.Tensor], max_and_lse: bool
) -> torch.Tensor:
    """Decoding over a flat list, so that padding follows the total and not the longest sequence."""
    queries = [_by_group(part, cache.spec.groups) for part in queries]
    softmax = _Softmax(queries[0], _value_width(cache))
    for pages, owners, lengths in group.items:
        hidden = torch.arange(PAGE_TOKENS, device=pages.device) >= lengths[:, None]
        keys, values = _as_they_are(cache)(*_read(cache, pages[:, None], PAGE_TOKENS, hidden))
        scores = _scores([part.index_select(0, owners) for part in queries], keys)
        softmax.add_by_owner(scores.masked_fill_(hidden[:, None, None], -torch.inf), values, owners)
    return softmax.result(max_and_lse).flatten(1, 2)[:, None]


def selected_positions(group: Group, selection: torch.Tensor) -> torch.Tensor:
    """[sequences, queries, top-k], with -1 past those that a row has."""
    places = torch.arange(selection.shape[-1], device=selection.device)
    in_sight = torch.minimum(selection.clamp(min=0), group.visible - 1)  # For padding rows.
    return in_sight.masked_fill_(places >= group.visible, -1)


def attend_selected(
    cache: Cache,
    group: Group,
    queries: Sequence[torch.Tensor],
    positions: torch.Tensor,
    max_and_lse: bool = False,
) -> torch.Tensor:
    def attend_rows(
        slots: torch.Tensor, hidden: torch.Tensor, *parts: torch.Tensor
    ) -> torch.Tensor:
        keys, values = _as_they_are(cache)(*_read(cache, slots, 1, hidden))
        scores = _scores([part[:, None] for part in parts], keys)
        scores.masked_fill_(hidden[:, None, None], -torch.inf)
        if max_and_lse:
            return torch.stack([scores.amax(-1), scores.logsumexp(-1)], -1)
        return scores.softmax(-1) @ values

    known = positions.clamp(min=0)
    pages = group.table.gather(1, known.flatten(1) // PAGE_TOKENS).view_as(known)
    by_row = (pages * PAGE_TOKENS + known % PAGE_TOKENS, positions < 0, *queries)
    pieces = map(attend_rows, *(each.flatten(0, 1).split(_SPARSE_ROWS) for each in by_row))
    return torch.cat(list(pieces))[:, 0].unflatten(0, group.shape)
