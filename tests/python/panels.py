"""Reads a converted file's integer weights by the layouts that src/core/formats.h states."""

import json

import numpy as np

# Bits, the offset of the codes, and the f16s that a row has before each group.
_CODINGS = {
    "q4": (4, 8, 0),
    "q5": (5, 16, 0),
    "q8": (8, 128, 0),
    "q4_k": (4, 0, 2),
    "q5_k": (5, 0, 2),
    "q6_k": (6, 32, 1),
}


def read(folder):
    """By name: the values [heads, rows, columns] and the bytes that they take."""
    data = np.fromfile(folder / "model.abyssal", np.uint8)
    start = 8 + int(data[:8].view(np.uint64)[0])
    header = json.loads(data[8:start].tobytes())
    tags = header.pop("__metadata__")
    weights = {}
    for name, entry in header.items():
        kind, _, group = tags[name].partition("/")
        if kind in _CODINGS:
            heads, rows, columns = map(int, tags[f"{name}:shape"].split("x"))
            packed = data[start:][slice(*entry["data_offsets"])]
            values = _values(packed, kind, int(group or 32), heads * rows // 16, columns)
            weights[name] = values.reshape(heads, rows, columns), len(packed)
    return weights


def _values(packed, kind, group, panels, columns):
    bits, offset, halves = _CODINGS[kind]
    size = panels * columns // group * (32 * halves + group // 32 * (32 + 64 * bits))
    groups = packed[:size].reshape(panels, columns // group, -1)
    blocks = groups[..., 32 * halves :].reshape(*groups.shape[:2], group // 32, -1)
    words = blocks[..., 32:].reshape(*blocks.shape[:3], bits, 16, 4).astype(np.int32)

    def quad(index):
        if bits == 8:
            return words[..., index, :, :]
        codes = words[..., index // 2, :, :] >> index % 2 * 4 & 15
        if top := bits - 4:
            codes |= (words[..., 4 + index * top // 8, :, :] >> index * top % 8 & 2**top - 1) << 4
        return codes

    # [panel, group, block, row, column]
    codes = (np.concatenate([quad(index) for index in range(8)], -1) - offset).astype(np.float32)
    if halves == 0:
        values = codes * blocks[..., :32].copy().view(np.float16)[..., None]
    else:
        scales = groups[..., : 32 * halves].copy().view(np.float16).astype(np.float32)
        factors = blocks[..., :32].view(np.int8).reshape(*blocks.shape[:3], 2, 16)
        first, second = np.moveaxis(scales.reshape(panels, -1, 1, halves, 16) * factors, 3, 0)[
            ..., None
        ]
        values = (
            first * codes - second
            if halves == 2
            else np.where(np.arange(32) < 16, first, second) * codes
        )
    return np.moveaxis(values, 3, 1)
