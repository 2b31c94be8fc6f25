// Products with weights in the very panels that a CPU reads, so that loading is one copy.
#pragma once

#include "backend/cuda/kernels/choices.h"
#include "backend/cuda/kernels/inputs.h"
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

// How many rows a tile should hold where a matrix gets about that many.
int tile_rows_for(int rows);

// inputs = swiglu(gate, up, limit). A product makes both, as its two heads, or the last of them.
struct Activation {
  Inputs inputs = {};
  Tensor gate = {};
  Tensor up = {};
  float limit = INFINITY;
};

struct Product {
  Weights weights;
  Inputs inputs;
  Operand out;
  const std::byte* twin = nullptr;  // If set, a second matrix of the layout, as head 1.
  // For experts. Head h of an expert's product is with directory[expert * kMlpMatrices + h]. The
  // shared expert's is with `weights` and `twin`.
  Grouping grouping = {};
  Directory directory = nullptr;
  int choices_per_input = 1;
  // If set, split_floats() of room, with which blocks may share the columns of a short matrix.
  float* partials = nullptr;

  // Steps before and after, each unless it is empty. With few rows they take no launch.
  Tensor unstaged = {};  // What `inputs` is still to be made from.
  Activation activation = {};
  Mixture mixture = {};
  uint32_t* arrivals = nullptr;  // kArrivals zeros, which it leaves so. For partials too.

  static constexpr int kArrivals = 1 << 16;
};

int64_t split_floats(const Card& device);

// out[row, head] = weights[head] inputs[row, head].
void multiply(const Stream& stream, const Product& product, int heads);

// Operations::embed.
void embed(const Stream& stream, const Weights& table, IndexTensor tokens, Tensor out);

}  // namespace abyssal::cuda
