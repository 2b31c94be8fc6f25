"""Matrices, which stay on the device in their own format and are expanded a piece at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn import functional

from abyssal._errors import Error
from abyssal._torch import fp8
from abyssal._torch.memory import PIECE

_PANEL_ROWS = 16
_CACHED_PIECE = 2**20  # On a CPU, small pieces stay in its cache, and starting one costs little.
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Layout(NamedTuple):
    format: str
    heads: int
    rows: int
    columns: int
    columns_per_scale: int


@dataclass
class Weights:
    """[heads, rows, columns]. With scales, columns are padded and cut into [blocks, block]."""

    format: str
    columns: int
    codes: torch.Tensor
    scales: torch.Tensor | None  # [heads, rows, blocks, 1]
    dtype: torch.dtype  # Of its products.

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Weights":
        """For changes to the first two axes."""
        scales = None if self.scales is None else function(self.scales)
        return replace(self, codes=function(self.codes), scales=scales)

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        if self.scales is None:
            return self.codes.to(dtype)
        codes, scales = self.codes, self.scales.float()
        if self.format == "fp8":
            codes, scales = fp8.as_halves(codes), scales * fp8.HALF_SCALE
        elif self.format == "q4":
            codes = torch.cat((codes & 15, codes >> 4), -1).view(torch.int8).sub_(8)
        # Each pass over so many values counts, and this one both scales and rounds.
        scaled = torch.mul(codes, scales, out=torch.empty_like(codes, dtype=dtype))
        return scaled.flatten(2)[..., : self.columns]

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """[heads, inputs, columns] to [heads, inputs, rows], in float32."""
        heads, rows = self.codes.shape[:2]
        piece = _CACHED_PIECE if x.device.type == "cpu" else PIECE
        step = rows if self.codes.dtype == self.dtype else max(piece // (heads * self.columns), 1)
        x = x.to(self.dtype)
        if rows <= step:
            return _product(x, self.values(self.dtype))
        pieces = (self._rows(first, step).values(self.dtype) for first in range(0, rows, step))
        return torch.cat([_product(x, piece) for piece in pieces], -1)

    def _rows(self, first: int, count: int) -> "Weights":
        return self.map(lambda tensor: tensor[:, first : first + count])


def _product(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if len(weights) == 1:  # It has a faster kernel.
        return functional.linear(x, weights[0]).float()
    return torch.bmm(x, weights.mT).float()


def unpack(packed: memoryview, layout: Layout, precise: bool, device: torch.device) -> Weights:
    """From the panels of src/formats/panels.h."""
    name, heads, rows, columns, _ = layout
    panels = torch.frombuffer(packed, dtype=torch.uint8).view(heads, -(-rows // _PANEL_ROWS), -1)

    def by_row(tensor: torch.Tensor) -> torch.Tensor:
        """[heads, panels, ..., 16 rows, run] as [heads, rows, ..., run], in memory of its own."""
        ordered = tensor.movedim(-2, 2).flatten(1, 2)[:, :rows]
        return ordered.clone(memory_format=torch.contiguous_format)

    if name in _FLOATS:
        runs = panels.view(_FLOATS[name]).unflatten(
            2, (-1, _PANEL_ROWS, 2 if name == "bf16" else 1)
        )
        codes, scales = by_row(runs).flatten(2)[..., :columns].contiguous(), None
    else:
        codes, scales = map(by_row, _blocks(panels, layout))
        if name == "q4":  # A block's first half then lies in the low nibbles.
            nibbles = torch.cat((codes & 15, codes >> 4), -1).flatten(3)
            codes = nibbles[..., :16] | (nibbles[..., 16:] << 4)
        else:
            codes = (codes ^ 128 if name == "q8" else codes).view(torch.int8).flatten(3)
        scales = scales.to(device)
    # Float16 would overflow, and BF16 would lose its last bits.
    dtype = torch.float32 if precise or name in ("f32", "f16") else torch.bfloat16
    return Weights(name, columns, codes.to(device), scales, dtype)


def _blocks(panels: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes [heads, panels, blocks, runs, 16, run] and scales [heads, panels, blocks, 16, 1]."""
    scale_type, run = (torch.float32, 1) if layout.format == "fp8" else (torch.float16, 4)
    scale_bytes = _PANEL_ROWS * scale_type.itemsize
    code_bytes = _PANEL_ROWS * layout.columns_per_scale // (2 if layout.format == "q4" else 1)
    size = scale_bytes + code_bytes
    blocks = functional.pad(panels, (0, -panels.shape[-1] % size)).unflatten(2, (-1, size))
    scales = blocks[..., :scale_bytes].contiguous().view(scale_type)
    return blocks[..., scale_bytes:].unflatten(3, (-1, _PANEL_ROWS, run)), scales.unsqueeze(-1)


def stack(experts: Sequence[Weights]) -> Weights:
    """The experts as heads of one matrix. They give their own memory up."""
    first = experts[0]
    if any(
        (each.format, each.codes.shape) != (first.format, first.codes.shape) for each in experts
    ):
        raise Error("a layer's experts differ in format, which this device can't run: set weights")
    scales = None if first.scales is None else torch.cat([each.scales for each in experts])
    whole = replace(first, codes=torch.cat([each.codes for each in experts]), scales=scales)
    for each in experts:
        each.codes = each.scales = None
    return whole
