// Which rows and panels of a product fall to a block, and where its results go.
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {

constexpr int kWarps = 4;
constexpr int kFewRows = 8;
constexpr int kSomeRows = 32;
constexpr int kManyRows = 64;

struct ProductParams {
  Product product;
  int tiles;
  int tile_rows;
  int step_warps = 1;  // Those that share panels.
  int rounds = 0;      // The steps that each warp takes. The grid's z counts such runs, or splits.

  __device__ RowTile tile() const {
    const int index = static_cast<int>(blockIdx.x) % tiles;
    if (product.grouping.tiles != nullptr) return product.grouping.tiles[index];
    return {0, index * tile_rows, min(tile_rows, product.inputs.rows - index * tile_rows)};
  }
  __device__ int panel_run() const { return static_cast<int>(blockIdx.x) / tiles; }
  __device__ static int head() { return static_cast<int>(blockIdx.y); }

  __device__ const std::byte* panel(const RowTile& rows, int index) const {
    const Weights& weights = product.weights;
    const std::byte* matrix = weights.data;
    if (rows.expert < product.grouping.experts) {
      matrix = product.directory[rows.expert * kMlpMatrices + head()];
    } else if (product.twin == nullptr) {
      index += head() * weights.layout.panels_per_head();
    } else if (head() == 1) {
      matrix = product.twin;
    }
    return matrix + index * weights.panel_bytes;
  }

  __device__ int out_row(const RowTile& rows, int i) const {
    const int32_t* order = product.grouping.order;
    return order != nullptr ? order[rows.first + i] : rows.first + i;
  }

  __device__ const std::byte* input(const RowTile& rows, int i) const {
    const Inputs& inputs = product.inputs;
    return inputs.data + out_row(rows, i) / product.choices_per_input * inputs.row_stride +
           head() * inputs.head_stride;
  }

  __device__ float* partial(int row, int split) const {
    return product.partials + (split * product.inputs.rows + row) * product.weights.layout.rows;
  }

  __device__ void put(int row, int column, float sum) const {
    const Operand& out = product.out;
    if (out.element == Element::kF32) {
      static_cast<float*>(out.data)[out.index(row, head(), column)] = sum;
    } else {
      static_cast<uint16_t*>(out.data)[out.index(row, head(), column)] =
          out.element == Element::kF16 ? ptx::pack<true>(sum, 0) : ptx::pack(sum, 0);
    }
  }

  __device__ void store(int row, int column, float sum) const {
    if (column >= product.weights.layout.rows) return;
    if (gridDim.z == 1) return put(row, column, sum);
    partial(row, static_cast<int>(blockIdx.z))[column] = sum;
  }
};

}  // namespace abyssal::cuda
