"""A ragged batch as groups of rows with a few fixed shapes. All of it is worked out on the host."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch

from abyssal._torch.compressor import Pooling
from abyssal._torch.paging import Paging, Segment, page_table
from abyssal._torch.shapes import Shapes
from abyssal._torch.sight import TILE, Sight, tiles_for_every_piece

# Each segment's first row, rows, cached tokens, pages and sliding pages.
Batch: TypeAlias = Sequence[tuple[int, int, int, bytes, bytes]]

_DECODE_ROWS = 8  # A longer segment is a prompt's.
_GROUP_ROWS = 32  # Decode rows that are worked on together.


class Group:
    """[sequences, queries] rows: single rows of several sequences, or one prompt's chunk.

    Padding repeats the last row. `put` replaces its results.
    """

    def __init__(self, segments: Sequence[Segment], shape: tuple[int, int], shapes: Shapes) -> None:
        self._shape = shape
        self._segments = segments
        self._shapes = shapes
        self._sights: dict[Paging, Sight] = {}
        size = shape[0] * shape[1]
        rows = np.concatenate([each.first_row + np.arange(each.rows) for each in segments])
        self.real_rows = len(rows)
        self._rows = shapes.upload(rows, size, rows[-1])
        self._sources = shapes.upload(range(len(rows)), size, len(rows) - 1)

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """From the batch's [rows, ...] to [sequences, queries, ...]."""
        return tensor.index_select(0, self._rows).unflatten(0, self._shape)

    def put(self, results: torch.Tensor, out: torch.Tensor) -> None:
        real = results.flatten(0, 1).index_select(0, self._sources)
        out.index_copy_(0, self._rows, real.to(out.dtype))

    def sight(self, paging: Paging) -> Sight:
        if paging not in self._sights:
            self._sights[paging] = Sight(self._segments, self._shape, paging, self._shapes)
        return self._sights[paging]


class Plan:
    """The prepared batch. What it works out for a cache serves all that are paged alike."""

    def __init__(self, batch: Batch, shapes: Shapes) -> None:
        self._shapes = shapes
        self._segments = [
            Segment(first_row, rows, cached, page_table(pages), page_table(sliding_pages))
            for first_row, rows, cached, pages, sliding_pages in batch
        ]
        self._rows = shapes.row_bucket(sum(each.rows for each in self._segments))
        self._groups: dict[tuple[tuple[int, int], bool], list[Group]] = {}
        self._slots: dict[Paging, torch.Tensor] = {}
        self._poolings: dict[tuple[Paging, int], Pooling] = {}

    def slots(self, paging: Paging) -> torch.Tensor:
        """Of the record that each row completes, or 0."""
        if paging not in self._slots:
            slots = np.zeros(self._rows, np.int64)
            for each in self._segments:
                positions = np.arange(each.cached // paging.ratio, each.length // paging.ratio)
                rows = each.first_row + (positions + 1) * paging.ratio - 1 - each.cached
                slots[rows] = each.slots(paging, positions)
            self._slots[paging] = self._shapes.upload(slots)
        return self._slots[paging]

    def pooling(self, paging: Paging, ratio: int) -> Pooling:
        if (key := (paging, ratio)) not in self._poolings:
            self._poolings[key] = Pooling(self._segments, self._rows, *key, self._shapes)
        return self._poolings[key]

    def groups(self, chosen: tuple[int, int], only_prompts: bool) -> list[Group]:
        """Of `chosen[1]` segments from `chosen[0]` on."""
        if (chosen, only_prompts) not in self._groups:
            segments = self._segments[chosen[0] : sum(chosen)]
            self._groups[chosen, only_prompts] = list(self._group(segments, only_prompts))
        return self._groups[chosen, only_prompts]

    def _group(self, segments: Sequence[Segment], only_prompts: bool) -> Iterator[Group]:
        singles = []
        for segment in segments:
            if only_prompts or segment.rows > _DECODE_ROWS:
                size = self._shapes.row_bucket(max(segment.rows, _DECODE_ROWS + 1))
                yield Group([segment], (1, size), self._shapes)
            else:
                singles += segment.single_rows()
        for first in range(0, len(singles), _GROUP_ROWS):
            some = singles[first : first + _GROUP_ROWS]
            size = min(self._shapes.row_bucket(len(some)), _GROUP_ROWS)
            yield Group(some, (size, 1), self._shapes)


def rehearsals(rows: int, only_prompts: bool, paging: Paging, shapes: Shapes) -> Iterator[Group]:
    """Groups that, with those for smaller batches, have every shape that one of `rows` can need."""

    def group(shape: tuple[int, int], tiles: int) -> Group:
        tokens = tiles * TILE * paging.ratio
        pages = np.zeros(-(-tokens // paging.page_tokens), np.int64)
        return Group([Segment(0, 1, tokens - 1, pages, pages)], shape, shapes)

    for size in (size for size in shapes.rows if size <= rows):
        if size > _DECODE_ROWS:
            yield group((1, size), tiles_for_every_piece(paging) if size == rows else 1)
        for tiles in [] if only_prompts else shapes.tiles if size == rows else shapes.tiles[:1]:
            yield group((min(size, _GROUP_ROWS), 1), tiles)
