"""Where a sequence's records lie among a cache's slots."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 64  # A model with compressed caches has a multiple of this.
# Page 0 takes the writes of rows that have no record, and stands in for absent pages. The engine's
# follow, so slot 0 is never a record's.
SPARE_PAGES = 1

Integers: TypeAlias = NDArray[np.int64]


class Paging(NamedTuple):
    """As in RecordSpec, of src/backend/specs.h."""

    ratio: int = 1
    window: int = 0
    page_tokens: int = PAGE_TOKENS
    page_records: int = PAGE_TOKENS
    bidirectional: bool = False


class Segment(NamedTuple):
    first_row: int
    rows: int
    cached: int
    pages: Integers  # Both as the cache numbers them.
    sliding_pages: Integers
    later: int = 0  # For a row that was cut from a segment: the rows that followed it there.

    @property
    def length(self) -> int:
        return self.cached + self.rows

    def single_rows(self) -> list["Segment"]:
        first_row, rows, cached, pages, sliding_pages, _ = self
        return [
            Segment(first_row + i, 1, cached + i, pages, sliding_pages, rows - 1 - i)
            for i in range(rows)
        ]

    def slots(self, paging: Paging, positions: Integers) -> Integers:
        """Positions count records. A page with fewer slots than records is a ring."""
        table = self.sliding_pages if paging.window else self.pages
        per_page = paging.page_tokens // paging.ratio
        pages: Integers = table[positions // per_page]
        return pages * paging.page_records + positions % per_page % paging.page_records


def page_table(engines: bytes) -> Integers:
    return np.frombuffer(engines, np.int32).astype(np.int64) + SPARE_PAGES
