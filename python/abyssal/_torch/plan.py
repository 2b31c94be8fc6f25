"""A ragged batch as groups of rows with a few fixed shapes. All of it is worked out on the host."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from abyssal._torch.cache import PAGE_TOKENS, SPARE_PAGES

_DECODE_ROWS = 8  # A longer segment is a prompt's.
_GROUP_ROWS = 32  # Decode rows that are worked on together.
_PROMPT_PAGES = 8  # The keys that a prompt's rows meet at once.


@dataclass(frozen=True)
class Shapes:
    rows: Sequence[int]  # Rising, like the next.
    pages: Sequence[int]
    table_width: int  # The pages of the longest possible sequence.
    device: torch.device

    def row_bucket(self, count: int) -> int:
        return self.rows[bisect.bisect_left(self.rows, count)]

    def page_pieces(self, count: int) -> list[int]:
        """Buckets that together hold so many pages."""
        whole, rest = divmod(count, self.pages[-1])
        last = [self.pages[bisect.bisect_left(self.pages, rest)]] if rest else []
        return [self.pages[-1]] * whole + last

    def upload(self, values: ArrayLike, size: int | None = None, fill: int = 0) -> torch.Tensor:
        array = np.array(values, np.int64)
        if size is not None:
            array = np.pad(array, (0, size - len(array)), constant_values=fill)
        return torch.from_numpy(array).to(self.device)


class Segment(NamedTuple):
    first_row: int
    rows: int
    cached: int
    pages: NDArray[np.int32]  # As the cache numbers them.


class Block(NamedTuple):
    """The same pages of each of a group's sequences."""

    pages: torch.Tensor  # [sequences, count]
    positions: torch.Tensor  # Of their tokens.


class Items(NamedTuple):
    """Part of a flat list of the pages that a group's rows see. Each is [count]."""

    pages: torch.Tensor
    owners: torch.Tensor  # The row in the group.
    lengths: torch.Tensor  # The slots that it sees; 0 for padding.


class Group:
    """[sequences, queries] rows: single rows of several sequences, or one prompt's chunk.

    Padding repeats the last row, but sees only one key. `put` replaces its results.
    """

    def __init__(self, segments: Sequence[Segment], shape: tuple[int, int], shapes: Shapes) -> None:
        self.shape = shape
        self.is_prompt = shape[1] > 1
        self._segments = segments
        self._shapes = shapes
        size = shape[0] * shape[1]
        rows = np.concatenate([each.first_row + np.arange(each.rows) for each in segments])
        visible = np.concatenate([each.cached + 1 + np.arange(each.rows) for each in segments])
        self.real_rows = len(rows)
        self._rows = shapes.upload(rows, size, rows[-1])
        self._sources = shapes.upload(range(len(rows)), size, len(rows) - 1)
        self.visible = shapes.upload(visible, size, 1).view(*shape, 1)

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """From the batch's [rows, ...] to [sequences, queries, ...]."""
        return tensor.index_select(0, self._rows).unflatten(0, self.shape)

    def put(self, results: torch.Tensor, out: torch.Tensor) -> None:
        real = results.flatten(0, 1).index_select(0, self._sources)
        out.index_copy_(0, self._rows, real.to(out.dtype))

    @functools.cached_property
    def table(self) -> torch.Tensor:
        """[sequences, the most pages]."""
        return self._shapes.upload(self._pages(0, self._shapes.table_width))

    @functools.cached_property
    def blocks(self) -> list[Block]:
        count = max(len(each.pages) for each in self._segments)
        prompt_pieces = [_PROMPT_PAGES] * -(-count // _PROMPT_PAGES)
        blocks, first = [], 0
        for size in prompt_pieces if self.is_prompt else self._shapes.page_pieces(count):
            positions = np.arange(first * PAGE_TOKENS, (first + size) * PAGE_TOKENS)
            blocks.append(Block(*map(self._shapes.upload, (self._pages(first, size), positions))))
            first += size
        return blocks

    @functools.cached_property
    def items(self) -> list[Items]:
        counts = [len(each.pages) for each in self._segments]
        left = [
            each.cached + 1 - PAGE_TOKENS * np.arange(len(each.pages)) for each in self._segments
        ]
        columns = (
            np.concatenate([each.pages for each in self._segments]),
            np.repeat(np.arange(len(counts)), counts),
            np.concatenate(left),
        )
        items, first = [], 0
        for size in self._shapes.page_pieces(sum(counts)):
            items.append(
                Items(*(self._shapes.upload(c[first : first + size], size) for c in columns))
            )
            first += size
        return items

    @functools.cached_property
    def totals_and_lengths(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For kernels that align a sequence's last row with its last key: the running totals of
        rows, the keys, and the table, as int32. A prompt's padding is a sequence of its own."""
        rows = [each.rows for each in self._segments]
        lengths = [each.cached + each.rows for each in self._segments]
        spare = [self.shape[1] - rows[0]] if self.is_prompt else [1] * (self.shape[0] - len(rows))
        table = self.table.repeat(2, 1) if self.is_prompt else self.table
        totals = self._shapes.upload(np.cumsum(rows + spare))
        return totals.int(), self._shapes.upload(np.maximum(lengths + spare, 1)).int(), table.int()

    def _pages(self, first: int, count: int) -> NDArray[np.int64]:
        pages = np.zeros((self.shape[0], count), np.int64)
        for row, segment in zip(pages, self._segments, strict=False):
            own = segment.pages[first : first + count]
            row[: len(own)] = own
        return pages


class Plan:
    """The prepared batch."""

    def __init__(self, segments: Sequence[tuple[int, int, int, bytes]], shapes: Shapes) -> None:
        self._shapes = shapes
        self._segments = [
            Segment(first_row, rows, cached, np.frombuffer(pages, np.int32) + SPARE_PAGES)
            for first_row, rows, cached, pages in segments
        ]
        self._groups: dict[tuple[tuple[int, int], bool], list[Group]] = {}
        slots = []
        for _, rows, cached, pages in self._segments:
            positions = np.arange(cached, cached + rows)
            slots += list(pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS)
        self.slots = shapes.upload(slots, shapes.row_bucket(len(slots)))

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
                continue
            for index, cached in enumerate(range(segment.cached, segment.cached + segment.rows)):
                pages = segment.pages[: cached // PAGE_TOKENS + 1]
                singles.append(Segment(segment.first_row + index, 1, cached, pages))
        for first in range(0, len(singles), _GROUP_ROWS):
            some = singles[first : first + _GROUP_ROWS]
            size = min(self._shapes.row_bucket(len(some)), _GROUP_ROWS)
            yield Group(some, (size, 1), self._shapes)


def rehearsals(rows: int, only_prompts: bool, shapes: Shapes) -> Iterator[Group]:
    """Groups that, with those for smaller batches, have every shape that one of `rows` can need."""

    def group(shape: tuple[int, int], pages: int) -> Group:
        # Nothing is read past the table, which a sequence alone could not fill.
        cached = min(pages, shapes.table_width) * PAGE_TOKENS - 1
        return Group([Segment(0, 1, cached, np.zeros(pages, np.int32))], shape, shapes)

    for size in (size for size in shapes.rows if size <= rows):
        if size > _DECODE_ROWS:
            yield group((1, size), 1)
        for pages in [] if only_prompts else shapes.pages if size == rows else shapes.pages[:1]:
            yield group((min(size, _GROUP_ROWS), 1), pages)
