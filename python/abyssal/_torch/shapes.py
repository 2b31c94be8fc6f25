"""The few sizes that everything is padded to."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Shapes:
    rows: Sequence[int]  # Rising, like the next.
    tiles: Sequence[int]  # Of 64 records, which is a page unless the cache is compressed.
    context: int  # The tokens of the longest possible sequence.
    device: torch.device

    def row_bucket(self, count: int) -> int:
        return self.rows[bisect.bisect_left(self.rows, count)]

    def tile_pieces(self, count: int) -> list[int]:
        """Buckets that together hold so many tiles."""
        whole, rest = divmod(count, self.tiles[-1])
        last = [self.tiles[bisect.bisect_left(self.tiles, rest)]] if rest else []
        return [self.tiles[-1]] * whole + last

    def upload(self, values: ArrayLike, size: int | None = None, fill: int = 0) -> torch.Tensor:
        """With a `size`, the first axis is padded to that."""
        array = np.array(values, np.int64)
        if size is not None:
            spare = np.full((size - len(array), *array.shape[1:]), fill)
            array = np.concatenate((array, spare))
        return torch.from_numpy(array).to(self.device)
