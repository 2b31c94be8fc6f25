"""Pools groups of tokens into entries. Only the rows that end a group cost any work."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from abyssal._torch.cache import Cache
from abyssal._torch.paging import Integers, Paging, Segment
from abyssal._torch.shapes import Shapes


class Piece(NamedTuple):
    """Some entries. An input comes from a row, or from a slot, or lies before the first token."""

    ends: torch.Tensor  # [entries]: the rows that get them, or -1 for padding.
    rows: torch.Tensor  # [entries, window], or -1.
    slots: torch.Tensor  # [entries, window], or 0.


class Pooling:
    """Where a batch's entries find their inputs, and which inputs the cache then keeps.

    A segment may need what an earlier one leaves in the cache. It is sent to that one's rows
    instead, so that the whole batch can read first and write afterwards.
    """

    def __init__(
        self, segments: Sequence[Segment], rows: int, paging: Paging, ratio: int, shapes: Shapes
    ) -> None:
        self._paging = paging
        self._shapes = shapes
        self._size = -(-rows // ratio)  # Of a piece, so that a prompt needs only one.
        self._writers: dict[int, int] = {}  # For each slot, the last row so far that takes it.
        found = []
        for segment in segments:
            ends = np.arange(segment.cached // ratio + 1, segment.length // ratio + 1) * ratio
            if len(ends):
                found.append(self._find_inputs(segment, ends))
            self._keep_inputs(segment)

        columns = [np.concatenate(each) for each in zip(*found, strict=True)]
        self.pieces = [
            self._piece(*(each[first : first + self._size] for each in columns))
            for first in range(0, sum(len(each[0]) for each in found), self._size)
        ]
        slots = np.zeros(rows, np.int64)
        slots[list(self._writers.values())] = list(self._writers)
        self.slots = shapes.upload(slots)  # For each row's inputs, or 0.

    def rehearsal(self) -> Piece:
        """All padding."""
        none = np.zeros((0, self._paging.window), np.int64)
        return self._piece(none[:, 0], none, none)

    def _find_inputs(self, segment: Segment, ends: Integers) -> tuple[Integers, Integers, Integers]:
        positions = ends[:, None] + np.arange(-self._paging.window, 0)
        rows = np.where(
            positions < segment.cached, -1, segment.first_row + positions - segment.cached
        )
        slots = np.zeros_like(rows)
        is_earlier = (positions >= 0) & (positions < segment.cached)
        slots[is_earlier] = segment.slots(self._paging, positions[is_earlier])
        rows[is_earlier] = [self._writers.get(slot, -1) for slot in slots[is_earlier].tolist()]
        return rows[:, -1], rows, slots

    def _keep_inputs(self, segment: Segment) -> None:
        """In a chunk that goes round a page's ring, later rows take the slots of earlier ones."""
        slots = segment.slots(self._paging, np.arange(segment.cached, segment.length))
        self._writers.update(
            {slot: row for row, slot in enumerate(slots.tolist(), segment.first_row)}
        )

    def _piece(self, ends: Integers, rows: Integers, slots: Integers) -> Piece:
        upload, size = self._shapes.upload, self._size
        return Piece(upload(ends, size, -1), upload(rows, size, -1), upload(slots, size))


def compress(
    cache: Cache, pieces: Sequence[Piece], inputs: torch.Tensor, bias: torch.Tensor, width: int
) -> torch.Tensor:
    """From [rows, values | gates] and a bias of [ratio, gates], to [rows, width]."""
    entries = inputs.new_zeros(1 + len(inputs), width)  # The first takes the padding.
    for piece in pieces:
        entries.index_copy_(0, piece.ends + 1, _pool(cache, piece, inputs, bias, width))
    return entries[1:]


def _pool(
    cache: Cache, piece: Piece, inputs: torch.Tensor, bias: torch.Tensor, width: int
) -> torch.Tensor:
    given = inputs.index_select(0, piece.rows.flatten().clamp(min=0)).unflatten(0, piece.rows.shape)
    is_given = (piece.rows >= 0)[..., None]
    both = torch.where(is_given, given, cache.main.read(piece.slots, 1)[:, 0])
    values, gates = both.unflatten(1, (-1, len(bias))).chunk(2, -1)  # [entries, groups, ratio, *]

    def own_halves(x: torch.Tensor) -> torch.Tensor:
        """Where two groups overlap, the first gives its first half and the second its second."""
        return torch.cat([half[:, group] for group, half in enumerate(x.split(width, -1))], 1)

    is_absent = ~is_given & (piece.slots == 0)[..., None]
    shares = own_halves(gates + bias).masked_fill_(is_absent, -torch.inf).softmax(1)
    return (shares * own_halves(values).masked_fill_(is_absent, 0)).sum(1)
