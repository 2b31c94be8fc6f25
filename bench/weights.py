"""One tensor of a GGUF file of random weights."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from block_types import TYPES, draw_rows

# Layers add little to the embedding, so each token keeps its own choice of experts. Otherwise deep
# layers send every token to the same few, which then sit in the processor's cache.
FAINT = 0.1

_PLAIN = {
    "f32": gguf.GGMLQuantizationType.F32,
    "bf16": gguf.GGMLQuantizationType.BF16,
    "i32": gguf.GGMLQuantizationType.I32,
}


class Weight(NamedTuple):
    name: str
    dims: tuple[int, ...]
    type: str = ""  # Empty: the mix decides.
    gain: float = 1.0  # The size of its outputs over that of its inputs. A vector's every value.
    choices: int = 0  # A table in i32 has distinct numbers below this in each row.

    @property
    def number(self) -> Any:
        # The package doesn't know ik_llama.cpp's types, and only writes their numbers.
        return _PLAIN[self.type] if self.type in _PLAIN else TYPES[self.type].number

    @property
    def bytes(self) -> int:
        *rows, columns = self.dims
        if self.type in _PLAIN:
            return math.prod(self.dims) * gguf.GGML_QUANT_SIZES[self.number][1]
        return math.prod(rows) * TYPES[self.type].row_bytes(columns)

    def draw(self, random: np.random.Generator) -> NDArray[Any]:
        if len(self.dims) == 1:
            return np.full(self.dims, self.gain, np.float32)
        *rows, columns = self.dims
        if self.choices:
            return random.random((*rows, self.choices)).argsort()[..., :columns].astype(np.int32)
        deviation = self.gain / math.sqrt(columns)
        if self.type in _PLAIN:
            values = random.normal(0, deviation, self.dims).astype(np.float32)
            return gguf.quantize(values, self.number)
        return draw_rows(random, self.type, math.prod(rows), columns, deviation)


def mlp(suffix: str, hidden: int, width: int, *stack: int, type: str = "") -> Iterator[Weight]:
    yield Weight(f"ffn_gate{suffix}.weight", (*stack, width, hidden), type)
    yield Weight(f"ffn_up{suffix}.weight", (*stack, width, hidden), type)
    yield Weight(f"ffn_down{suffix}.weight", (*stack, hidden, width), type, FAINT)
