"""One layer's paged cache. A latent is stored once, and apart from its rotary key."""

import enum
from typing import NamedTuple

import torch
from torch.nn import functional

from abyssal._torch import fp8
from abyssal._torch.paging import Paging

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_COLUMNS_PER_SCALE = {"fp8": 128, "q8": 32}


class Record(enum.IntEnum):
    LATENT = 0
    KEY_VALUE = 1
    INDEX_KEY = 2
    SHARED = 3
    COMPRESSOR_INPUT = 4


class Spec(NamedTuple):
    record: int
    format: str
    groups: int
    first_width: int
    second_width: int
    paging: Paging = Paging()

    @property
    def value_width(self) -> int:
        if self.record == Record.SHARED:
            return self.first_width + self.second_width
        return self.first_width if self.record == Record.LATENT else self.second_width


class Part:
    """Some columns of every record, as [slots, groups, width]."""

    def __init__(self, name: str, shape: tuple[int, int, int], device: torch.device) -> None:
        # A fused kernel may read slots that it then masks. RAM is better left untouched.
        make = torch.empty if device.type == "cpu" else torch.zeros
        self._format = name
        self._width = shape[-1]
        self._block = min(_COLUMNS_PER_SCALE.get(name, 0), self._width)
        self.codes = make(shape, dtype=_FLOATS.get(name, torch.int8), device=device)
        blocks = -(-self._width // self._block) if self._block else 0
        self._scales = make((*shape[:2], blocks), dtype=torch.float32, device=device)

    @property
    def nbytes(self) -> int:
        return int(self.codes.nbytes + self._scales.nbytes)

    def write(self, slots: torch.Tensor, values: torch.Tensor) -> None:
        if self._block:
            blocks = self._in_blocks(values)
            scales = blocks.abs().amax(-1) / (fp8.LARGEST if self._format == "fp8" else 127)
            scaled = blocks * torch.where(scales >= 2.0**-126, 1 / scales, 0)[..., None]
            codes = fp8.encode(scaled) if self._format == "fp8" else scaled.round()
            values = codes.flatten(-2)[..., : self._width]
            self._scales.index_copy_(0, slots, scales)
        codes, values = self.codes, values.to(self.codes.dtype)
        if self._block and self._width % 4 == 0:  # Ascend scatters int8 on its slow AI CPU.
            codes, values = codes.view(torch.int32), values.contiguous().view(torch.int32)
        codes.index_copy_(0, slots, values)

    def read(self, indices: torch.Tensor, run: int) -> torch.Tensor:
        """Runs of so many slots: [batch, count] gives [batch, groups, count * run, width]."""

        def take(stored: torch.Tensor) -> torch.Tensor:
            runs = stored.unflatten(0, (-1, run)).index_select(0, indices.flatten())
            return runs.view(len(indices), -1, *stored.shape[1:]).transpose(1, 2)

        values = take(self.codes)
        values = fp8.decode(values) if self._format == "fp8" else values.float()
        if not self._block:
            return values
        scaled = self._in_blocks(values) * take(self._scales)[..., None]
        return scaled.flatten(-2)[..., : self._width]

    def _in_blocks(self, values: torch.Tensor) -> torch.Tensor:
        if spare := -self._width % self._block:
            values = functional.pad(values, (0, spare))
        return values.unflatten(-1, (-1, self._block))


class Cache:
    def __init__(self, spec: Spec, slots: int, device: torch.device) -> None:
        self.spec = spec
        self.paging = spec.paging
        is_shared_fp8 = spec.record == Record.SHARED and spec.format == "fp8"
        self._is_split = spec.record == Record.LATENT or is_shared_fp8
        rotary = spec.second_width if self._is_split else 0
        shape = slots, spec.groups, spec.first_width + spec.second_width - rotary
        self.main = Part(spec.format, shape, device)
        # As on a CPU, it is never rounded to 8 bits.
        rotary_format = "bf16" if spec.format in _COLUMNS_PER_SCALE else spec.format
        self.rotary = Part(rotary_format, (slots, spec.groups, rotary), device)

    def write(self, slots: torch.Tensor, first: torch.Tensor, second: torch.Tensor | None) -> None:
        if self._is_split:
            self.rotary.write(slots, second)
        elif second is not None:
            first = torch.cat((first, second), -1)
        self.main.write(slots, first)

    def read(self, indices: torch.Tensor, run: int) -> list[torch.Tensor]:
        """Copies, as `Part.read` gives them: both parts of the records, or a shared one whole."""
        main = self.main.read(indices, run)
        if self.spec.record == Record.KEY_VALUE:
            return list(main.split([self.spec.first_width, self.spec.second_width], -1))
        if not self._is_split:
            return [main]
        parts = [main, self.rotary.read(indices, run)]
        return parts if self.spec.record == Record.LATENT else [torch.cat(parts, -1)]
