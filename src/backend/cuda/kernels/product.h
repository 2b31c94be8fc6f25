// Products with weights in the very panels that a CPU reads, so that loading is one copy.
#pragma once

#include "backend/cuda/kernels/operand.h"
#include "backend/cuda/runtime.h"
#include "formats/panel_decoder.h"

namespace abyssal::cuda {

struct Weights {
  MatrixLayout layout;
  int64_t panel_bytes = 0;
  const std::byte* data = nullptr;

  // Of row `r` of a panel.
  __host__ __device__ float value(const std::byte* panel, int r, int column) const {
    const auto [code, scale] = decode_weight(layout, panel, r, column);
    return code * scale;
  }
};

// Activations, rounded as a format of weights wants them, in blocks of 32 columns. A block of int8
// has its float scale after the codes.
struct Inputs {
  static constexpr Element element_for(WeightFormat format) {
    if (is_integer(format)) return Element::kInt8;
    return format == WeightFormat::kFp8 || format == WeightFormat::kBf16 ? Element::kBf16
                                                                         : Element::kF32;
  }
  static constexpr int block_bytes(Element element) {
    return kBlockColumns * bytes_of(element) + (element == Element::kInt8 ? 16 : 0);
  }

  std::byte* data = nullptr;
  Element element = Element::kF32;
  int rows = 0;
  int64_t row_stride = 0;   // In bytes.
  int64_t head_stride = 0;  // 0 gives every head of the weights the same input.
};

// Of x, or if `up` isn't empty of silu(x) * up. It takes up to 4 bytes for each padded column.
Inputs stage_inputs(const Stream& stream, Scratch& scratch, WeightFormat format, Tensor x,
                    Tensor up = {});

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

  static constexpr int kMlpMatrices = 3;
};

// out[row, head] = weights[head] inputs[row, head].
void multiply(const Stream& stream, const Product& product, int heads);

}  // namespace abyssal::cuda
