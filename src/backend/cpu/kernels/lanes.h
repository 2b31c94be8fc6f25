// Moves queries into the lanes of a QueryBlock, and their results out again.
#pragma once

#include <utility>

#include "backend/cpu/kernels/elementwise.h"

namespace abyssal::cpu {

// Each round interleaves the first half of the rows with the second.
template <typename F, int... kLane>
ABYSSAL_INLINE void transpose(F* rows, std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr int kLanes = sizeof...(kLane);
  ABYSSAL_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    F next[kLanes];
    ABYSSAL_UNROLL
    for (int i = 0; i < kLanes; i += 2) {
      const F a = rows[i / 2];
      const F b = rows[(kLanes + i) / 2];
      next[i] = __builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * kLanes)...);
      next[i + 1] = __builtin_shufflevector(a, b, ((kLanes + kLane) / 2 + kLane % 2 * kLanes)...);
    }
    ABYSSAL_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

template <typename Isa>
void rows_to_lanes(const float* const* rows, int lanes, int width, float factor, float* out) {
  using F = typename Isa::F;
  for (int lane = 0; lane < lanes; lane += Isa::kLanes) {
    for_each_vector<Isa>(width, [&](int64_t first, size_t bytes) ABYSSAL_INLINE_LAMBDA {
      F square[Isa::kLanes];
      ABYSSAL_UNROLL
      for (int i = 0; i < Isa::kLanes; ++i) square[i] = read_part<F>(rows[lane + i] + first, bytes);
      transpose(square, std::make_integer_sequence<int, Isa::kLanes>{});
      for (int i = 0; i * sizeof(float) < bytes; ++i)
        write(out + (first + i) * lanes + lane, square[i] * factor);
    });
  }
}

template <typename Isa>
void lanes_to_rows(const float* values, int lanes, int width, const float* factors,
                   float* const* rows, int count) {
  using F = typename Isa::F;
  for (int lane = 0; lane < count; lane += Isa::kLanes) {
    for_each_vector<Isa>(width, [&](int64_t first, size_t bytes) ABYSSAL_INLINE_LAMBDA {
      F square[Isa::kLanes] = {};
      for (int i = 0; i * sizeof(float) < bytes; ++i)
        square[i] = read<F>(values + (first + i) * lanes + lane) * read<F>(factors + lane);
      transpose(square, std::make_integer_sequence<int, Isa::kLanes>{});
      for (int i = 0; i < lesser(Isa::kLanes, count - lane); ++i)
        __builtin_memcpy(rows[lane + i] + first, square + i, bytes);
    });
  }
}

template <typename Isa>
void add_weighted(const float* terms, const float* weights, int lanes, int width, bool first,
                  float* sums) {
  using F = typename Isa::F;
  for (int lane = 0; lane < lanes; lane += Isa::kLanes) {
    const F weight = read<F>(weights + lane);
    for (int at = lane; at < width * lanes; at += lanes)
      write(sums + at, (first ? F{} : read<F>(sums + at)) + read<F>(terms + at) * weight);
  }
}

}  // namespace abyssal::cpu
