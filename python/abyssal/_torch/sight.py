"""What a group's rows see of a cache, in the forms that attention and the indexer read it in.

Records are fetched in runs, which lie together in a page, and counted in tiles of 64.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from abyssal._torch.paging import Integers, Paging, Segment
from abyssal._torch.shapes import Shapes

TILE = 64
_PROMPT_TILES = 8  # The keys that a prompt's rows meet at once.
_LAST_TILES = 2  # The same for the last of them, where a tile takes thousands of tokens to fill.
_BAND_ROWS = 64  # A prompt's rows that share one copy of their windows.


class Block(NamedTuple):
    """The same records of each of a group's sequences."""

    runs: torch.Tensor  # [sequences, count]
    positions: torch.Tensor


class Items(NamedTuple):
    """Part of a flat list of the tiles that a group's rows see."""

    runs: torch.Tensor  # [count, the runs of a tile]
    owners: torch.Tensor  # [count]: the row in the group.
    lengths: torch.Tensor  # [count]: the slots that it sees; 0 for padding.


class Bands(NamedTuple):
    """The windows of some consecutive rows, which overlap."""

    slots: torch.Tensor  # [bands, rows of a band + window - 1], with 0 for no record.
    hidden: torch.Tensor  # [bands, rows of a band, as many]


def prompt_pieces(paging: Paging, tiles: int) -> list[int]:
    """Blocks that together hold so many tiles."""
    last = _LAST_TILES if paging.page_records < TILE else _PROMPT_TILES
    whole, rest = divmod(tiles, _PROMPT_TILES)
    return [_PROMPT_TILES] * whole + [last] * -(-rest // last)


def tiles_for_every_piece(paging: Paging) -> int:
    """So many that a prompt meets each size of block."""
    return _PROMPT_TILES + 1 if paging.page_records < TILE else 1


class Sight:
    """For [sequences, queries] rows. Padding sees what a sequence's first token does."""

    def __init__(
        self, segments: Sequence[Segment], shape: tuple[int, int], paging: Paging, shapes: Shapes
    ) -> None:
        self.shape = shape
        self.is_prompt = shape[1] > 1
        self.run = math.gcd(paging.page_records, TILE)
        self._segments = segments
        self._paging = paging
        self._shapes = shapes
        self._tiles = [-(-(each.length // paging.ratio) // TILE) for each in segments]
        self.most_visible = max(each.length for each in segments) // paging.ratio

    @functools.cached_property
    def visible(self) -> torch.Tensor:
        """[sequences, queries, 1]: the records up to each row."""
        ratio = self._paging.ratio
        tokens = np.concatenate([each.cached + 1 + np.arange(each.rows) for each in self._segments])
        counts = self._shapes.upload(tokens // ratio, math.prod(self.shape), 1 // ratio)
        return counts.view(*self.shape, 1)

    @functools.cached_property
    def table(self) -> torch.Tensor:
        """[sequences, the most runs]."""
        most = self._shapes.context // self._paging.ratio // self.run
        return self._shapes.upload(self._runs_of_all(0, most))

    def slots_of(self, positions: torch.Tensor) -> torch.Tensor:
        """Of records at [sequences, ...] positions."""
        runs = self.table.gather(1, positions.flatten(1) // self.run).view_as(positions)
        return runs * self.run + positions % self.run

    @functools.cached_property
    def blocks(self) -> list[Block]:
        count = max(self._tiles)
        if self.is_prompt:
            sizes = prompt_pieces(self._paging, count)
        else:
            sizes = self._shapes.tile_pieces(count)
        blocks, first = [], 0
        for size in (tiles * TILE for tiles in sizes):
            runs = self._runs_of_all(first // self.run, size // self.run)
            blocks.append(Block(*map(self._shapes.upload, (runs, np.arange(first, first + size)))))
            first += size
        return blocks

    @functools.cached_property
    def items(self) -> list[Items]:
        per_tile = TILE // self.run
        own = list(zip(self._segments, self._tiles, strict=True))
        runs = [self._runs(each, 0, tiles * per_tile) for each, tiles in own]
        left = [each.length // self._paging.ratio - TILE * np.arange(tiles) for each, tiles in own]
        columns = (
            np.concatenate(runs).reshape(-1, per_tile),
            np.repeat(np.arange(len(own)), self._tiles),
            np.concatenate(left),
        )
        items, first = [], 0
        for size in self._shapes.tile_pieces(sum(self._tiles)):
            items.append(
                Items(*(self._shapes.upload(c[first : first + size], size) for c in columns))
            )
            first += size
        return items

    @functools.cached_property
    def bands(self) -> Bands:
        """Of a cache with a window. The last band may go on past a prompt's rows."""
        if self._paging.bidirectional:
            return self._last_windows()
        window, rows = self._paging.window, min(self.shape[1], _BAND_ROWS)
        places = np.arange(0, self.shape[1], rows)[:, None] + np.arange(1 - window, rows)
        slots = np.zeros((self.shape[0], *places.shape), np.int64)
        for own, segment in zip(slots, self._segments, strict=False):
            positions = segment.cached + places
            exists = (positions >= 0) & (positions < segment.length)
            own[exists] = segment.slots(self._paging, positions[exists])
        slots = slots.reshape(-1, places.shape[1])
        ahead = np.arange(places.shape[1]) - np.arange(rows)[:, None]  # Of a window's start.
        hidden = (slots == 0)[:, None] | (ahead < 0) | (ahead >= window)
        return Bands(self._shapes.upload(slots), self._shapes.upload(hidden).bool())

    @functools.cached_property
    def totals_and_lengths(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For kernels that align a sequence's last row with its last key: the running totals of
        rows, the keys, and the table, as int32. A prompt's padding is a sequence of its own."""
        rows = [each.rows for each in self._segments]
        spare = [self.shape[1] - rows[0]] if self.is_prompt else [1] * (self.shape[0] - len(rows))
        # A rehearsal's sequence may be longer than the table.
        lengths = np.clip([each.length for each in self._segments] + spare, 1, self._shapes.context)
        table = self.table.repeat(2, 1) if self.is_prompt else self.table
        totals = self._shapes.upload(np.cumsum(rows + spare))
        return totals.int(), self._shapes.upload(lengths).int(), table.int()

    def _last_windows(self) -> Bands:
        """A band for each sequence, all of whose rows see what the last of their segment does."""
        slots = np.zeros((self.shape[0], self._paging.window), np.int64)
        for own, segment in zip(slots, self._segments, strict=False):
            end = segment.length + segment.later
            positions = np.arange(max(end - len(own), 0), end)
            own[: len(positions)] = segment.slots(self._paging, positions)
        hidden = np.repeat((slots == 0)[:, None], self.shape[1], 1)
        return Bands(self._shapes.upload(slots), self._shapes.upload(hidden).bool())

    def _runs(self, segment: Segment, first: int, count: int) -> Integers:
        """Zeros past the sequence's end."""
        end = min((first + count) * self.run, segment.length // self._paging.ratio)
        starts = segment.slots(self._paging, np.arange(first * self.run, end, self.run))
        runs = np.zeros(count, np.int64)
        runs[: len(starts)] = starts // self.run
        return runs

    def _runs_of_all(self, first: int, count: int) -> Integers:
        runs = np.zeros((self.shape[0], count), np.int64)
        runs[: len(self._segments)] = [self._runs(each, first, count) for each in self._segments]
        return runs
