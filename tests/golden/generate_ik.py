"""Writes ik-types.npz: rows of each of ik_llama.cpp's types, from its quantiser, and their values.

Run it with the path of that project's libggml.so.
"""

import ctypes
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

import gguf_files

ROWS = 8


class DefaultParameters(ctypes.Structure):
    _fields_ = (("zeros", ctypes.c_size_t * 3),)


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def quantize(ggml, kind, weights, importance):
    rows, columns = map(ctypes.c_int64, weights.shape)
    data = np.zeros((ROWS, ggml.ggml_row_size(kind.value, columns)), np.uint8)
    arguments = (address(weights), address(data), ctypes.c_int64(0), rows, columns)
    ggml.ggml_quantize_chunk(kind.value, *arguments, address(importance), None)
    return data


def dequantize(ggml, kind, data, columns):
    values = np.zeros((ROWS, columns), np.float32)
    together = 4 if kind.name.endswith("_R4") else 1
    for row in range(0, ROWS, together):
        getattr(ggml, f"dequantize_row_{kind.name.lower()}")(
            address(data[row:]), address(values[row:]), ctypes.c_int64(together * columns)
        )
    if kind.name != "IQ6_K":
        return values
    # This one function follows a cubic. The quantiser and the kernels use its rounded values.
    blocks = data.reshape(-1, 212)
    scales = blocks[:, :2].view(np.float16).astype(np.float32) * blocks[:, 4:20].view(np.int8)
    scales = scales.repeat(16, axis=1).reshape(values.shape)
    return scales * np.round(values / np.where(scales == 0, 1, scales))


def main():
    ggml = ctypes.CDLL(sys.argv[1])
    ggml.ggml_init(DefaultParameters())  # Fills its table of F16 values.
    random = np.random.default_rng(0)
    arrays = {}
    for kind in gguf_files.IkType:
        for columns in (256, 512):
            sizes = random.uniform(0.002, 0.08, (ROWS, columns // 16)).repeat(16, axis=1)
            weights = (random.standard_t(6, (ROWS, columns)) * sizes).astype(np.float32)
            data = quantize(ggml, kind, weights, random.uniform(0.5, 2, columns).astype(np.float32))
            arrays[f"{kind.name} {columns}"] = data
            arrays[f"{kind.name} {columns} values"] = dequantize(ggml, kind, data, columns)
    np.savez_compressed(gguf_files.IK_VECTORS, **arrays)


if __name__ == "__main__":
    main()
