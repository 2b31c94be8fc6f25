// A product's inputs, rounded once for all the blocks that read them.
#pragma once

#include <cmath>

#include "backend/cuda/kernels/operand.h"
#include "backend/cuda/runtime.h"
#include "formats/packed_matrix.h"

namespace abyssal::cuda {

// Activations, as a format of weights wants them, in blocks of 32 columns:
//
//   int8       codes, a float scale, and for weights with minima the sum of each half's values
//   f16        codes, as many more for what rounding them left, and a float scale
//   bf16, f32  values
struct Inputs {
  static constexpr Element element_for(WeightFormat format) {
    using enum WeightFormat;
    if (is_integer(format)) return Element::kInt8;
    if (format == kF16) return Element::kF16;
    return format == kFp8 || format == kBf16 ? Element::kBf16 : Element::kF32;
  }
  static constexpr int code_bytes(Element element) {
    return kBlockColumns * (element == Element::kF16 ? 4 : bytes_of(element));
  }
  static constexpr bool has_scale(Element element) {
    return element == Element::kInt8 || element == Element::kF16;
  }
  static constexpr int block_bytes(Element element) {
    return code_bytes(element) + (has_scale(element) ? 16 : 0);
  }
  // In any format, for so many padded columns.
  static constexpr int64_t most_bytes(int64_t columns) {
    return ceil_div(columns, kBlockColumns) * block_bytes(Element::kF16);
  }

  // Room for those of a tensor of that shape.
  static Inputs take(Scratch& scratch, WeightFormat format, int rows, int heads, int width);

  bool serves(WeightFormat format) const {
    return element == element_for(format) && (has_sums || traits(format).minima.bits == 0);
  }

  std::byte* data = nullptr;
  int rows = 0;
  int width = 0;  // Of a head, in whole blocks.
  Element element = Element::kF32;
  bool has_sums = false;
  int64_t row_stride = 0;   // In bytes.
  int64_t head_stride = 0;  // 0 gives every head of the weights the same input.
};

// Of x, or if `up` isn't empty of swiglu(x, up, limit).
void stage_inputs(const Stream& stream, const Inputs& inputs, Tensor x, Tensor up = {},
                  float limit = INFINITY);
Inputs stage_inputs(const Stream& stream, Scratch& scratch, WeightFormat format, Tensor x);

}  // namespace abyssal::cuda
