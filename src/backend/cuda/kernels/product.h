// Products with weights in the very panels that a CPU reads, so that loading is one copy.
#pragma once

#include <cmath>

#include "backend/cuda/kernels/operand.h"
#include "backend/cuda/runtime.h"
#include "formats/block_decoder.h"

namespace abyssal::cuda {

struct Weights {
  static Weights of(const MatrixLayout& layout, const std::byte* data, const uint32_t* grid) {
    return {layout, layout.panel_bytes(), data, BlockPlaces::of(layout), grid};
  }

  MatrixLayout layout;
  int64_t panel_bytes = 0;
  const std::byte* data = nullptr;
  BlockPlaces places;              // Of an integer format,
  const uint32_t* grid = nullptr;  // and the device's copy of its grid, if it has one.
};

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

  std::byte* data = nullptr;
  int rows = 0;
  int64_t row_stride = 0;   // In bytes.
  int64_t head_stride = 0;  // 0 gives every head of the weights the same input.
};

// Of x, or if `up` isn't empty of swiglu(x, up, limit).
Inputs stage_inputs(const Stream& stream, Scratch& scratch, WeightFormat format, Tensor x,
                    Tensor up = {}, float limit = INFINITY);

// Some rows that go through one matrix.
struct RowTile {
  int32_t expert;
  int32_t first;  // In `order`.
  int32_t count;  // 0: the tile is spare.
};

// The choices of all rows, sorted by expert and cut into tiles. A choice's number is row * choices
// per row + slot, and is also its row of the result.
struct Grouping {
  const RowTile* tiles = nullptr;
  const int32_t* order = nullptr;
  int tile_count = 0;
  int tile_rows = 0;
};

// How many rows a tile should hold where a matrix gets about that many.
int tile_rows_for(int rows);

struct Product {
  Weights weights;
  Inputs inputs;
  Operand out;
  const std::byte* twin = nullptr;  // If set, a second matrix of the layout, as head 1.
  // For experts. Head h of an expert's product is with directory[expert * kMlpMatrices + h].
  Grouping grouping = {};
  const std::byte* const* directory = nullptr;
  int choices_per_input = 1;
  // If set, split_floats() of room, with which blocks may share the columns of a short matrix.
  float* partials = nullptr;

  static constexpr int kMlpMatrices = 3;
};

int64_t split_floats(const Card& device);

// out[row, head] = weights[head] inputs[row, head].
void multiply(const Stream& stream, const Product& product, int heads);

// Operations::embed.
void embed(const Stream& stream, const Weights& table, IndexTensor tokens, Tensor out);

}  // namespace abyssal::cuda
