"""Random blocks of GGUF's types: every bit is drawn, but for scales that set the weights' size."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class BlockType(NamedTuple):
    number: int
    bytes: int
    level_rms: float  # Of what random bits put beside a scale of 1.
    columns: int = 256
    scale_at: int = 0
    row_scale: type[np.floating] | None = None  # If it is there and not in each block.
    centre: float = 0  # The minimum, after the scale, that centres the weights.

    def row_bytes(self, columns: int) -> int:
        scale = np.dtype(self.row_scale).itemsize if self.row_scale else 0
        return scale + columns // self.columns * self.bytes


TYPES = {
    "q4_0": BlockType(2, 18, 4.6, 32),
    "q5_0": BlockType(6, 22, 9.2, 32),
    "q8_0": BlockType(8, 34, 74, 32),
    "q2_k": BlockType(10, 84, 14, scale_at=80, centre=1.5),
    "q3_k": BlockType(11, 110, 43, scale_at=108),
    "q4_k": BlockType(12, 144, 258, centre=7.5),
    "q6_k": BlockType(14, 210, 1370, scale_at=208),
    "iq4_nl": BlockType(20, 18, 68, 32),
    "iq4_xs": BlockType(23, 136, 1260),
    "mxfp4": BlockType(39, 17, 5.9, 32),
    "iq1_s": BlockType(19, 50, 7.3),
    "iq1_m": BlockType(29, 56, 7.3),
    "iq2_xxs": BlockType(16, 66, 50),
    "iq2_xs": BlockType(17, 74, 52),
    "iq2_s": BlockType(22, 82, 52),
    "iq3_xxs": BlockType(18, 98, 150),
    "iq3_s": BlockType(21, 110, 145),
    "iq2_k": BlockType(137, 76, 85),
    "iq3_k": BlockType(138, 110, 630),
    "iq4_k": BlockType(139, 144, 1260),
    "iq5_k": BlockType(140, 176, 1230),
    "iq6_k": BlockType(141, 212, 4850),
    "iq2_ks": BlockType(145, 70, 170, row_scale=np.float16),
    "iq3_ks": BlockType(156, 102, 315, row_scale=np.float16),
    "iq4_ks": BlockType(144, 136, 5000, row_scale=np.float32),
    "iq5_ks": BlockType(152, 168, 4900, row_scale=np.float32),
}


def draw_rows(
    random: np.random.Generator, name: str, rows: int, columns: int, deviation: float
) -> NDArray[np.uint8]:
    kind = TYPES[name]
    size = rows * kind.row_bytes(columns)
    data = random.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]
    spans = data.reshape(rows, -1) if kind.row_scale else data.reshape(-1, kind.bytes)
    unit = deviation / kind.level_rms
    # Levels don't average zero, so scales of one sign would give all outputs a common part.
    scales = random.choice(np.array([-unit, unit], kind.row_scale or np.float16), (len(spans), 1))
    if name == "mxfp4":
        spans[:, 0] = 128 + round(math.log2(unit))
    elif name == "iq1_m":  # Its scale is the top nibbles of the last four words.
        nibbles = scales.view(np.uint16) >> np.array([0, 4, 8, 12], np.uint16) & 15
        spans[:, 49::2] = spans[:, 49::2] & 15 | nibbles << 4
    else:
        fields = np.hstack([scales, kind.centre * scales]) if kind.centre else scales
        stored = fields.view(np.uint8)
        spans[:, kind.scale_at : kind.scale_at + stored.shape[1]] = stored
    return data
