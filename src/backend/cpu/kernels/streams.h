// The arithmetic of hyper-connections, whose matrices have a few long rows. So the vector lanes run
// along the rows. Each sum is made alike whatever tile it falls in.
#pragma once

#include <utility>

#include "backend/cpu/kernels/elementwise.h"

namespace abyssal::cpu {

template <int kApart, typename F, int... kLane>
ABYSSAL_INLINE float sum_of_lanes(F x, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kApart == 0) {
    return x[0];
  } else {
    return sum_of_lanes<kApart / 2>(x + __builtin_shufflevector(x, x, (kLane ^ kApart)...), lanes);
  }
}

// out[r * out_stride + j] = x[r] . weights[j], for j below `count`.
template <typename Isa, int kRows, int kOutputs>
ABYSSAL_INLINE void dot_tile(const float* const* x, const float* const* weights, int width,
                             int count, float* out, int64_t out_stride) {
  using F = typename Isa::F;
  F sums[kRows][kOutputs] = {};
  for_each_vector<Isa>(width, [&](int i, size_t bytes) ABYSSAL_INLINE_LAMBDA {
    F inputs[kRows];
    ABYSSAL_UNROLL
    for (int r = 0; r < kRows; ++r) inputs[r] = read_part<F>(x[r] + i, bytes);
    ABYSSAL_UNROLL
    for (int j = 0; j < kOutputs; ++j) {
      F weight = read_part<F>(weights[j] + i, bytes);
      Isa::pin(weight);
      ABYSSAL_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][j] = Isa::fma(inputs[r], weight, sums[r][j]);
    }
  });
  ABYSSAL_UNROLL
  for (int j = 0; j < kOutputs; ++j) {
    ABYSSAL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float sum =
          sum_of_lanes<Isa::kLanes / 2>(sums[r][j], std::make_integer_sequence<int, Isa::kLanes>{});
      if (j < count) out[r * out_stride + j] = sum;
    }
  }
}

template <typename Isa>
void dot_rows(const RowDots& dots) {
  constexpr int kRows = Isa::kRegisters / 8;
  constexpr int kOutputs = 6;
  for (int row = 0, rows = 0; row < dots.rows; row += rows) {
    rows = dots.rows - row >= kRows ? kRows : 1;
    float* out = dots.out + row * dots.out_stride;
    const float* x[kRows] = {};
    for (int r = 0; r < rows; ++r) {
      x[r] = dots.x + (row + r) * dots.x_stride;
      dot_tile<Isa, 1, 1>(x + r, x + r, dots.width, 1, out + r * dots.out_stride + dots.outputs, 0);
    }
    for (int first = 0; first < dots.outputs; first += kOutputs) {
      const int count = lesser(kOutputs, dots.outputs - first);
      const float* weights[kOutputs];
      for (int j = 0; j < kOutputs; ++j)
        weights[j] = dots.weights + (first + lesser(j, count - 1)) * dots.weight_stride;
      if (rows == 1) {
        dot_tile<Isa, 1, kOutputs>(x, weights, dots.width, count, out + first, 0);
      } else {
        dot_tile<Isa, kRows, kOutputs>(x, weights, dots.width, count, out + first, dots.out_stride);
      }
    }
  }
}

template <typename Isa>
void sum_rows(const RowSums& sums) {
  using F = typename Isa::F;
  const RowSums own = sums;  // No store can change a copy.
  with_constant<kMaxStreams + 1>(own.input_count, [&](auto count) ABYSSAL_INLINE_LAMBDA {
    for_each_vector<Isa>(own.width, [&](int c, size_t bytes) ABYSSAL_INLINE_LAMBDA {
      F inputs[count.value];
      ABYSSAL_UNROLL
      for (int i = 0; i < count.value; ++i) inputs[i] = read_part<F>(own.inputs[i] + c, bytes);
      for (int j = 0; j < own.output_count; ++j) {
        F sum{};
        ABYSSAL_UNROLL
        for (int64_t i = 0; i < count.value; ++i)
          sum = Isa::fma(inputs[i], splat<F>(own.weights[i * own.output_count + j]), sum);
        __builtin_memcpy(own.outputs[j] + c, &sum, bytes);
      }
    });
  });
}

}  // namespace abyssal::cpu
