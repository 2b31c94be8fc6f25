"""Published number formats and the safetensors container, written apart from the engine's.

The `safetensors` package would refuse to write the broken files that some tests need, and numpy has
neither BF16 nor FP8.
"""

import json
from dataclasses import dataclass

import numpy as np

STORAGE = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": np.uint16,
    "F8_E4M3": np.uint8,
    "F8_E8M0": np.uint8,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}
INT4_GROUP = 32
FP4_BLOCK = 32

_E4M3_MAGNITUDES = np.array(
    [m / 2**9 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)][:-1]
)
_E4M3_VALUES = np.concatenate([_E4M3_MAGNITUDES, [np.nan], -_E4M3_MAGNITUDES, [np.nan]])
_FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)


@dataclass(frozen=True)
class Tensor:
    dtype: str  # As safetensors spells it.
    data: np.ndarray  # BF16 and FP8 are held as their bits.

    def floats(self):
        if self.dtype == "BF16":
            return (self.data.astype(np.uint32) << 16).view(np.float32)
        if self.dtype == "F8_E4M3":
            return _E4M3_VALUES[self.data].astype(np.float32)
        if self.dtype == "F8_E8M0":
            return np.ldexp(np.float32(1), self.data.astype(np.int32) - 127)
        return self.data.astype(np.float32)


def encode(values, dtype):
    """Rounds `values` to the nearest numbers of `dtype`."""
    values = np.asarray(values, np.float32)
    if dtype == "BF16":
        return Tensor(dtype, ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16))
    if dtype == "F8_E4M3":
        midpoints = (_E4M3_MAGNITUDES[:-1] + _E4M3_MAGNITUDES[1:]) / 2
        codes = np.searchsorted(midpoints, np.abs(values)) + 128 * np.signbit(values)
        return Tensor(dtype, codes.astype(np.uint8))
    if dtype == "F8_E8M0":
        return Tensor(dtype, (127 + np.round(np.log2(values))).astype(np.uint8))
    return Tensor(dtype, values.astype(STORAGE[dtype]))


def dequantize_fp8(weight, scales, block):
    rows, columns = np.indices(weight.data.shape, sparse=True)
    return weight.floats() * scales.floats()[rows // block[0], columns // block[1]]


def pack_int4(levels):
    """Packs integers from -8 to 7 as compressed-tensors does: plus 8, lowest nibble first."""
    nibbles = (levels + 8).astype(np.uint8)
    return Tensor("I32", (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(np.int32))


def dequantize_int4(packed, scales):
    columns = np.arange(8 * packed.data.shape[1])
    levels = ((packed.data[:, columns // 8] >> 4 * (columns % 8)) & 15) - 8
    return levels.astype(np.float32) * scales.floats()[:, columns // INT4_GROUP]


def pack_fp4(codes):
    """As DeepSeek does: an even column is the low nibble of its byte."""
    return Tensor("I8", (codes[:, 0::2] | codes[:, 1::2] << 4).astype(np.uint8).view(np.int8))


def dequantize_fp4(packed, scales):
    columns = np.arange(2 * packed.data.shape[1])
    codes = packed.data.view(np.uint8)[:, columns // 2] >> 4 * (columns % 2) & 15
    return _FP4_VALUES[codes] * scales.floats()[:, columns // FP4_BLOCK]


def write_safetensors(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        begin, end = end, end + tensor.data.nbytes
        header[name] = {
            "dtype": tensor.dtype,
            "shape": list(tensor.data.shape),
            "data_offsets": [begin, end],
        }
    write_container(path, header, b"".join(tensor.data.tobytes() for tensor in tensors.values()))


def write_container(path, header, payload):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + payload)


def read_container(path):
    """Returns the parsed header and the bytes after it."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def flip_bit(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        [byte] = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def extents_of(path):
    """Where each tensor begins and ends in the file, in that order."""
    header, payload = read_container(path)
    start = path.stat().st_size - len(payload)
    del header["__metadata__"]
    offsets = sorted((entry["data_offsets"], name) for name, entry in header.items())
    return {name: (start + begin, start + end) for (begin, end), name in offsets}


def damage_tensor(path, index):
    """Flips a bit in the middle of the tensor at that place in the file, and returns its name."""
    name, (begin, end) = list(extents_of(path).items())[index]
    flip_bit(path, (begin + end) // 2)
    return name
