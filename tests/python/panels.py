"""Reads a converted file's quantised weights, by a second statement of the stored layouts."""

import json
from typing import NamedTuple

import numpy as np
from gguf import quants

IQ2, IQ3 = [-31, -13, 1, 17], [-63, -40, -23, -10, 1, 13, 28, 47]
IQ4, FP4 = quants.IQ4_NL.kvalues, quants.MXFP4.kvalues
IQ5 = [-126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6]
IQ5 += [-1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121]
IQ6 = np.round(np.polyval([0.0011972, -0.11218, 6.2568, -127], np.arange(64)))


class Layout(NamedTuple):
    """A field is (first bit, bits, stride), with negative bits if it is signed."""

    bytes: int
    words: int
    levels: object  # By code, or the type whose grid it has.
    factors: tuple = ()
    parts: int = 1
    odd: bool = False
    minima: tuple = ()
    shift: int = 0
    flags: tuple = ()  # With a shift and none of these, they are in the group's header.
    row_scale: object = None
    unit: float = 1
    indices: tuple = ()  # The first bits of their low bytes and of their tops, and a top's size.
    signs: tuple = ()


def _grid(kind, size, words, factors, parts, unit, indices, signs):
    return Layout(size, words, kind, factors, parts, True, unit=unit, indices=indices, signs=signs)


_LAYOUTS = {
    "q4": Layout(0, 4, range(-8, 8)),
    "q5": Layout(0, 5, range(-16, 16)),
    "q8": Layout(0, 8, range(-128, 128)),
    "q2_k": Layout(2, 2, range(4), (0, 4, 8), 2, minima=(4, 4, 8)),
    "q3_k": Layout(2, 3, range(-4, 4), (2, -6, 8), 2),
    "q4_k": Layout(2, 4, range(16), (0, 8, 0), minima=(8, 8, 0)),
    "q5_k": Layout(2, 5, range(32), (0, 8, 0), minima=(8, 8, 0)),
    "q6_k": Layout(2, 6, range(-32, 32), (0, -8, 8), 2),
    "iq4_nl": Layout(0, 4, IQ4),
    "iq4_xs": Layout(1, 4, IQ4, (0, -8, 0)),
    "mxfp4": Layout(0, 4, FP4),
    "iq2_k": Layout(1, 2, IQ2, (0, -4, 4), 2, shift=5),
    "iq3_k": Layout(2, 3, IQ3, (3, -5, 8), 2, True, shift=4, flags=(0, 1, 8)),
    "iq4_k": Layout(2, 4, IQ4, (2, -6, 8), 2, shift=4, flags=(0, 1, 8)),
    "iq5_k": Layout(2, 5, IQ5, (2, -6, 8), 2, shift=2, flags=(0, 1, 8)),
    "iq6_k": Layout(2, 6, IQ6, (0, -8, 8), 2, shift=1),
    "iq2_ks": Layout(1, 2, IQ2, (3, -5, 0), shift=5, flags=(0, 1, 0), row_scale="f2"),
    "iq3_ks": Layout(1, 3, IQ3, (3, -5, 0), shift=4, flags=(0, 1, 0), row_scale="f2"),
    "iq4_ks": Layout(1, 4, IQ4, (1, -7, 0), 1, True, shift=4, flags=(0, 1, 0), row_scale="f4"),
    "iq5_ks": Layout(1, 5, IQ5, (1, -7, 0), 1, True, shift=2, flags=(0, 1, 0), row_scale="f4"),
    "iq1_s": _grid(quants.IQ1_S, 2, 1, (0, 3, 0), 1, 1, (16, 4, 3), (3, 1, 0)),
    "iq1_m": _grid(quants.IQ1_S, 3, 1, (0, 3, 5), 2, 1, (24, 12, 3), (8, 1, 1)),
    "iq2_xxs": _grid(quants.IQ2_XXS, 0, 2, (60, 4, 0), 1, 1 / 8, (0, 0, 0), (32, 28, 0)),
    "iq2_xs": _grid(quants.IQ2_XS, 1, 2, (0, 4, 68), 2, 1 / 8, (8, 4, 1), (40, 28, 0)),
    "iq2_s": _grid(quants.IQ2_S, 2, 2, (0, 4, 4), 2, 1 / 8, (16, 8, 2), (48, 32, 0)),
    "iq3_xxs": _grid(quants.IQ3_XXS, 0, 3, (92, 4, 0), 1, 1 / 4, (0, 0, 0), (64, 28, 0)),
    "iq3_s": _grid(quants.IQ3_S, 2, 3, (0, 8, 0), 1, 1, (16, 8, 1), (80, 32, 0)),
}


def read(folder):
    """By name: the values [heads, rows, columns] and the bytes that they take."""
    data = np.fromfile(folder / "model.abyssal", np.uint8)
    start = 8 + int(data[:8].view(np.uint64)[0])
    header = json.loads(data[8:start].tobytes())
    tags = header.pop("__metadata__")
    del header["checksums"]
    weights = {}
    for name, entry in header.items():
        kind, _, group = tags[name].partition("/")
        if kind in _LAYOUTS or kind == "q8t":
            heads, rows, columns = map(int, tags[f"{name}:shape"].split("x"))
            packed = data[start:][slice(*entry["data_offsets"])]
            values = (
                _transposed(packed, columns)
                if kind == "q8t"
                else _values(packed, kind, int(group or 32), heads * rows // 16, columns)
            )
            weights[name] = values.reshape(heads, rows, columns), len(packed)
    return weights


def _transposed(packed, columns):
    stored = packed.view([("scale", "f4", 1), ("base", "f4", 1), ("codes", "i1", 16)])
    values = stored["scale"] * stored["codes"] + stored["base"]
    return values.reshape(-1, columns, 16).swapaxes(1, 2)


def _values(packed, kind, group, panels, columns):
    """Arrays are [panel, group, block, row, ...]."""
    layout = _LAYOUTS[kind]
    group = columns if layout.row_scale else group
    scale_type = np.dtype("u1" if kind == "mxfp4" else layout.row_scale or "f2")
    scale_bytes = 16 * scale_type.itemsize
    header = scale_bytes + (32 if layout.minima or (layout.shift and not layout.flags) else 0)
    size = header + group // 32 * 16 * (layout.bytes + 4 * layout.words)
    groups = packed[: panels * columns // group * size].reshape(panels, columns // group, 1, size)
    blocks = groups[..., header:].reshape(*groups.shape[:2], group // 32, -1)
    front = blocks.shape[:3]
    side = blocks[..., : 16 * layout.bytes].reshape(*front, layout.bytes, 16).swapaxes(3, 4)
    words = blocks[..., 16 * layout.bytes :].reshape(*front, -1, 16, 4).swapaxes(3, 4)
    bits = np.concatenate([side, words.reshape(*front, 16, -1)], -1)
    bits = np.unpackbits(bits, axis=-1, bitorder="little")

    def by_column(field):
        return _fields(bits, field, layout.parts).repeat(32 // layout.parts, -1)

    if layout.indices:
        levels = _grid_levels(layout, bits)
    else:
        levels = np.array(layout.levels)[_codes(words, layout.words)]
    if layout.flags:
        levels += layout.shift * by_column(layout.flags)
    elif layout.shift:
        flags = groups[..., scale_bytes:header].reshape(*front[:2], 1, 2, 16).swapaxes(3, 4)
        levels += layout.shift * (flags >> np.arange(front[2])[:, None, None] & 1).repeat(16, -1)

    scales = groups[..., :scale_bytes].copy().view(scale_type).astype(np.float32)[..., None]
    scales = np.exp2(scales - 128) if kind == "mxfp4" else scales * layout.unit
    if layout.factors:
        factors = by_column(layout.factors).astype(np.float32)
        scales = scales * (2 * factors + 1 if layout.odd else factors)
    values = scales * levels.astype(np.float32)
    if layout.minima:
        minima = groups[..., scale_bytes:header].copy().view(np.float16).astype(np.float32)
        values -= minima[..., None] * by_column(layout.minima).astype(np.float32)
    return np.moveaxis(values, 3, 1)


def _fields(bits, field, count):
    first, size, stride = field
    weights = 2 ** np.arange(abs(size))
    weights[-1] *= np.sign(size)
    return bits[..., first + stride * np.arange(count)[:, None] + np.arange(abs(size))] @ weights


def _codes(words, bits):
    def piece(word, first, count):
        return words[..., word, :] >> first & 2**count - 1

    def quad(q):
        if bits == 3:
            return (
                piece(q // 2, q % 2 * 3, 3) if q < 6 else piece(q - 6, 6, 2) | piece(2, q, 1) << 2
            )
        if top := bits - 4 if bits in (5, 6) else 0:
            return piece(q // 2, q % 2 * 4, 4) | piece(4 + q * top // 8, q * top % 8, top) << 4
        return piece(q * bits // 8, q * bits % 8, bits)

    return np.concatenate([quad(q) for q in range(8)], -1)


def _grid_levels(layout, bits):
    layout.levels.init_grid()
    grid = layout.levels.grid[0, 0]
    low, top, top_bits = layout.indices
    indices = _fields(bits, (low, 8, 8), 32 // grid.shape[1])
    if top_bits:
        indices += 256 * _fields(bits, (top, top_bits, top_bits), 32 // grid.shape[1])
    levels = grid[indices].reshape(*bits.shape[:-1], 32)
    first, size, _ = layout.signs
    if size == 1:
        return levels + (1 - 2 * _fields(bits, layout.signs, 4)).repeat(8, -1) / 8
    signs = bits[..., first : first + 32].reshape(*bits.shape[:-1], 8, 4).copy()
    if size == 28:
        signs[..., 7, :] = signs[..., :7, :].sum(-2) % 2
    by_column = signs[..., [0, 2, 4, 6, 1, 3, 5, 7], :].swapaxes(-1, -2).reshape(levels.shape)
    return np.where(by_column, -levels, levels)
