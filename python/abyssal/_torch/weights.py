"""Matrices, which stay on the device in their own format and are expanded a piece at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn import functional

from abyssal._errors import Error
from abyssal._torch import fp8, mxfp4
from abyssal._torch.memory import PIECE

_CACHED_PIECE = 2**20  # On a CPU, small pieces stay in its cache, and starting one costs little.
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Layout(NamedTuple):
    format: str
    heads: int
    rows: int
    columns: int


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
        codes, scales = self.codes, self.scales
        if self.format == "fp8":
            codes, scales = fp8.as_halves(codes), scales * fp8.HALF_SCALE
        elif self.format == "mxfp4":
            codes, scales = mxfp4.as_halves(codes), mxfp4.decode_scales(scales)
        elif self.format == "q4":
            pairs = codes.half()  # Ascend runs shifts on its slow AI CPU.
            high = (pairs / 16).floor_()
            codes = torch.cat((pairs.sub_(high, alpha=16), high), -1).sub_(8)
        # Each pass over so many values counts, and this one both scales and rounds.
        scaled = torch.mul(codes, scales.float(), out=torch.empty_like(codes, dtype=dtype))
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


def load(
    plain: memoryview,
    factors: memoryview | None,
    layout: Layout,
    precise: bool,
    device: torch.device,
) -> Weights:
    """From the codes and scales of src/formats/plain_matrix.h, which are only lent."""
    name, heads, rows, columns = layout
    codes = torch.frombuffer(plain, dtype=_FLOATS.get(name, torch.int8)).view(heads, rows, -1)
    scales = None
    if factors is not None:
        scales = torch.frombuffer(factors, dtype=torch.float32).view(heads, rows, -1, 1)
        codes = codes.unflatten(2, (scales.shape[2], -1))
        if name == "mxfp4":
            codes, scales = codes.view(torch.uint8), mxfp4.encode_scales(scales)
        elif name != "fp8":
            scales = scales.half()
        scales = scales.to(device, copy=True)
    if name == "q4":  # A block's first half lies in the low nibbles.
        nibbles = (codes + 8).view(torch.uint8)
        codes = nibbles[..., :16] | (nibbles[..., 16:] << 4)
    # Float16 would overflow, and BF16 would lose its last bits.
    dtype = torch.float32 if precise or name in ("f32", "f16") else torch.bfloat16
    return Weights(name, columns, codes.to(device, copy=True), scales, dtype)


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
