// The small steps that a product's own blocks take before and after it, to save their launches.
//
// A step after it needs the results of several blocks. Those count their arrivals, and the last one
// takes the step for their columns. No block waits for another, and no bit depends on which it is.
#pragma once

#include "backend/cuda/kernels/product_params.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/staging.h"

namespace abyssal::cuda {

// The few blocks that share a head all write the same bytes. A barrier must follow.
__device__ inline void stage_own_inputs(const Product& product) {
  const int width = product.inputs.width;
  const int head = ProductParams::head();
#pragma unroll 1
  for (int i = thread(); i < product.inputs.rows * width; i += threads()) {
    stage(product.inputs, i / width, head, i % width,
          value_or_zero(product.unstaged, i / width, head, i % width));
  }
}

// Whether all of so many blocks have now come by. If so, this one sees all that they wrote.
__device__ inline bool arrives_last(uint32_t* arrivals, int blocks) {
  bool& is_last = as<bool>(ptx::shared_memory());
  __syncthreads();
  if (thread() == 0) {
    const auto others = static_cast<uint32_t>(blocks - 1);
    __threadfence();
    is_last = atomicInc(arrivals, others) == others;  // It wraps round to 0.
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

// Calls body(row, column), with 32 neighbouring columns in a warp if there are so many.
template <typename Body>
__device__ void for_each_result(int rows, int first_column, int columns, int end,
                                const Body& body) {
#pragma unroll 1
  for (int i = thread(); i < rows * columns; i += threads()) {
    if (first_column + i % columns < end) body(i / columns, first_column + i % columns);
  }
}

// `columns` are those that a block has.
__device__ inline void add_splits(const ProductParams& params, const RowTile& rows, int columns) {
  const Product& product = params.product;
  const auto splits = static_cast<int>(gridDim.z);
  if (!arrives_last(product.arrivals + blockIdx.x, splits)) return;
  for_each_result(rows.count, params.panel_run() * columns, columns, product.weights.layout.rows,
                  [&](int i, int column) {
                    float sum = 0;
                    for (int split = 0; split < splits; ++split)
                      sum += params.partial(rows.first + i, split)[column];
                    params.put(rows.first + i, column, sum);
                  });
}

// The blocks of one tile, for both heads, that make up at least one block of inputs.
__device__ inline void activate(const ProductParams& params, const RowTile& rows, int columns) {
  const Product& product = params.product;
  const Activation& activation = product.activation;
  const int width = product.weights.layout.rows;
  const int shared_columns = max(columns, kBlockColumns);
  const int run = params.panel_run() * columns / shared_columns;
  const int first = run * shared_columns;
  const int counter = run * params.tiles + static_cast<int>(blockIdx.x) % params.tiles;
  const int blocks = 2 * ceil_div(min(shared_columns, width - first), columns);
  if (!arrives_last(product.arrivals + counter, blocks)) return;
  for_each_result(rows.count, first, shared_columns, activation.inputs.width,
                  [&](int i, int column) {
                    const int row = params.out_row(rows, i);
                    stage(activation.inputs, row, 0, column,
                          swiglu(value_or_zero(activation.gate, row, 0, column),
                                 value_or_zero(activation.up, row, 0, column), activation.limit));
                  });
}

// The blocks of all tiles, spare ones too.
__device__ inline void mix(const ProductParams& params, int columns) {
  const Mixture& mixture = params.product.mixture;
  if (!arrives_last(params.product.arrivals + params.panel_run(), params.tiles)) return;
  for_each_result(mixture.out.rows, params.panel_run() * columns, columns, mixture.out.width,
                  [&](int row, int column) { mixture.add_up(row, column); });
}

}  // namespace abyssal::cuda
