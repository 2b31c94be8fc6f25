// Plain rows, as safetensors keep them, to panels with the very same codes.
#pragma once

#include "formats/packed_matrix.h"

namespace abyssal {

// 16 rows, each from the panel's first column on. Their columns must be whole blocks.
struct PlainRows {
  const std::byte* first;
  int64_t stride;
};

// F32, F16 or BF16.
void repack_floats(const MatrixLayout& layout, PlainRows values, std::byte* panel);

// These three return false if a weight would not be finite. `scales` is [scales per row][16 rows].

bool repack_fp8(const MatrixLayout& layout, PlainRows codes, const float* scales, std::byte* panel);

// Two codes to a byte from the low bits up, each 8 too high, to q4.
bool repack_int4(const MatrixLayout& layout, PlainRows codes, const float* scales,
                 std::byte* panel);

// Two codes to a byte from the low bits up, and an E8M0 scale for each block, to MXFP4.
bool repack_fp4(const MatrixLayout& layout, PlainRows codes, PlainRows scales, std::byte* panel);

}  // namespace abyssal
