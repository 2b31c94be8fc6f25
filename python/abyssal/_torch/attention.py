"""Attention for one group of rows, in float32.

Queries are [sequences, queries, heads, width], in one part or two, and already scaled. The result
has the same first three axes.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch.nn import functional

from abyssal._torch.cache import Cache, Record
from abyssal._torch.sight import TILE, Sight
from abyssal._torch.softmax import Softmax
from abyssal._torch.weights import Weights

# From the parts of some records, the parts of their keys, and their values.
_Reading: TypeAlias = Callable[[list[torch.Tensor]], tuple[list[torch.Tensor], torch.Tensor]]

_SPARSE_ROWS = 32  # Each has its own copy of its records.


def _as_they_are(cache: Cache) -> _Reading:
    if cache.spec.record == Record.KEY_VALUE:
        return lambda parts: (parts[:1], parts[1])
    return lambda parts: (parts, parts[0])


def _read(
    cache: Cache, indices: torch.Tensor, run: int, unused: torch.Tensor
) -> list[torch.Tensor]:
    """Unused slots, [batch, keys], may hold NaN, which no weight of zero would cancel."""
    return [part.masked_fill_(unused[:, None, :, None], 0) for part in cache.read(indices, run)]


def _scores(queries: Sequence[torch.Tensor], keys: Sequence[torch.Tensor]) -> torch.Tensor:
    scores = queries[0] @ keys[0].mT
    return scores.add_(queries[1] @ keys[1].mT) if len(keys) > 1 else scores


def _by_group(queries: torch.Tensor, groups: int) -> torch.Tensor:
    """[sequences, groups, queries * heads of a group, width]."""
    return queries.unflatten(2, (groups, -1)).transpose(1, 2).flatten(2, 3)


def _by_row(softmax: Softmax, rows: int) -> Softmax:
    """Undoes `_by_group`."""
    return softmax.map(lambda x: x.unflatten(2, (rows, -1)).transpose(1, 2).flatten(2, 3))


def _hide(scores: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """In place, for scores by group. `hidden` is [sequences, queries, keys]."""
    scores.unflatten(2, (hidden.shape[1], -1)).masked_fill_(hidden[:, None, :, None], -torch.inf)
    return scores


def attend(cache: Cache, sight: Sight, queries: Sequence[torch.Tensor]) -> Softmax:
    if sight.is_prompt:
        reading, width = _as_they_are(cache), cache.spec.value_width
        return _attend_prompt(cache, sight, queries, cache.spec.groups, reading, width)
    return _attend_tiles(cache, sight, queries)


def attend_expanded(
    cache: Cache, sight: Sight, queries: Sequence[torch.Tensor], key_up: Weights, value_up: Weights
) -> Softmax:
    to_keys, to_values = (each.values(torch.float32).mT for each in (key_up, value_up))

    def expand(parts: list[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Tensor]:
        latent, rotary = parts
        return [latent @ to_keys, rotary], latent @ to_values

    return _attend_prompt(cache, sight, queries, len(to_keys), expand, to_values.shape[-1])


def _attend_prompt(
    cache: Cache,
    sight: Sight,
    queries: Sequence[torch.Tensor],
    groups: int,
    reading: _Reading,
    width: int,
) -> Softmax:
    queries = [_by_group(part, groups) for part in queries]
    softmax = Softmax.empty(queries[0], width)
    for runs, positions in sight.blocks:
        hidden = positions >= sight.visible  # [1, rows, keys]
        keys, values = reading(_read(cache, runs, sight.run, hidden.all(1)))
        softmax.add(_hide(_scores(queries, keys), hidden), values)
    return _by_row(softmax, sight.shape[1])


def _attend_tiles(cache: Cache, sight: Sight, queries: Sequence[torch.Tensor]) -> Softmax:
    """Decoding over a flat list, so that padding follows the total and not the longest sequence."""
    queries = [_by_group(part, cache.spec.groups) for part in queries]
    softmax = Softmax.empty(queries[0], cache.spec.value_width)
    for runs, owners, lengths in sight.items:
        hidden = torch.arange(TILE, device=runs.device) >= lengths[:, None]
        keys, values = _as_they_are(cache)(_read(cache, runs, sight.run, hidden))
        scores = _scores([part.index_select(0, owners) for part in queries], keys)
        softmax.add_by_owner(_hide(scores, hidden[:, None]), values, owners)
    return _by_row(softmax, 1)


def _attend_slots(
    cache: Cache, slots: torch.Tensor, hidden: torch.Tensor, *queries: torch.Tensor
) -> Softmax:
    """Each of a batch has its own `slots`, and some rows. `hidden` is [batch, rows, slots]."""
    keys, values = _as_they_are(cache)(_read(cache, slots, 1, hidden.all(1)))
    scores = _scores([_by_group(part, cache.spec.groups) for part in queries], keys)
    return _by_row(Softmax.of(_hide(scores, hidden), values), hidden.shape[1])


def attend_window(cache: Cache, sight: Sight, queries: torch.Tensor) -> Softmax:
    slots, hidden = sight.bands
    sequences, rows = sight.shape
    if spare := -rows % hidden.shape[1]:
        queries = functional.pad(queries, (0, 0, 0, 0, 0, spare))
    by_band = queries.reshape(*hidden.shape[:2], *queries.shape[2:])
    softmax = _attend_slots(cache, slots, hidden, by_band)
    return softmax.map(lambda x: x.reshape(sequences, -1, *x.shape[2:])[:, :rows])


def selected_positions(sight: Sight, selection: torch.Tensor) -> torch.Tensor:
    """[sequences, queries, top-k], with -1 past those that a row has."""
    places = torch.arange(selection.shape[-1], device=selection.device)
    in_sight = torch.minimum(selection.clamp(min=0), sight.visible - 1)  # For padding rows.
    return in_sight.masked_fill_(places >= sight.visible, -1)


def attend_selected(
    cache: Cache, sight: Sight, queries: Sequence[torch.Tensor], positions: torch.Tensor
) -> Softmax:
    slots = sight.slots_of(positions.clamp(min=0)).flatten(0, 1)
    by_row = (slots, *(each.flatten(0, 1)[:, None] for each in (positions < 0, *queries)))
    pieces = zip(*(each.split(_SPARSE_ROWS) for each in by_row), strict=True)
    softmax = Softmax.concatenate(_attend_slots(cache, *piece) for piece in pieces)
    return softmax.map(lambda x: x[:, 0].unflatten(0, sight.shape))
