// Rounds the inputs of an integer product to int8.
#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/cpu/kernels/vector.h"

namespace abyssal::cpu {

// Folds a vector for each lane into one, whose lane i is the `combine` of all of vector i.
template <typename Isa, int kCount = Isa::kLanes, typename I = typename Isa::I>
ABYSSAL_INLINE I fold_lanes(I* vectors, const auto& combine) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    [&]<int... kLane>(std::integer_sequence<int, kLane...>) ABYSSAL_INLINE_LAMBDA {
      ABYSSAL_UNROLL
      for (int64_t i = 0; i < kCount / 2; ++i) {
        const I a = vectors[2 * i];
        const I b = vectors[2 * i + 1];
        vectors[i] = combine(__builtin_shufflevector(a, b, (2 * kLane)...),
                             __builtin_shufflevector(a, b, (2 * kLane + 1)...));
      }
    }
    (std::make_integer_sequence<int, Isa::kLanes>{});
    return fold_lanes<Isa, kCount / 2>(vectors, combine);
  }
}

// Up to a vector of blocks. Whatever there is one of for each block is computed in their lanes.
template <typename Isa>
void quantize_blocks(const float* x, int64_t count, QuantizedBlock* out) {
  using F = typename Isa::F;
  using I = typename Isa::I;
  using U = typename Isa::U;
  constexpr int kLanes = Isa::kLanes;
  I sizes[kLanes] = {};  // Compared as bits, so that a NaN reaches the scale.
  for (int64_t b = 0; b < count; ++b) {
    ABYSSAL_UNROLL
    for (int i = 0; i < kBlockColumns; i += kLanes)
      sizes[b] = greater(sizes[b], read<I>(x + b * kBlockColumns + i) & INT32_MAX);
  }
  const F scales =
      F(fold_lanes<Isa>(sizes, [](I a, I b) ABYSSAL_INLINE_LAMBDA { return greater(a, b); })) / 127;
  const F inverses = inverse_of(scales);

  // Narrow sums keep the first two codes of every four apart from the last two. So do these.
  const I apart = (lane_numbers<I>() & 2) != 0;
  I sums[2][kLanes] = {};  // Of each half of a block.
  for (int64_t b = 0; b < count; ++b) {
    I codes[kBlockColumns / kLanes];
    ABYSSAL_UNROLL
    for (int i = 0; i < kBlockColumns; i += kLanes) {
      const F rounded = read<F>(x + b * kBlockColumns + i) * inverses[b] + kRounder;
      const I own = codes[i / kLanes] = I(U(rounded) << 24) >> 24;
      sums[2 * i / kBlockColumns][b] += apart ? I(U(own) << 16) : own;
    }
    Isa::write_bytes(codes, out[b].codes);
  }
  const auto add = [](I a, I b) ABYSSAL_INLINE_LAMBDA { return a + b; };
  const I half = fold_lanes<Isa>(sums[0], add);
  const I whole = half + fold_lanes<Isa>(sums[1], add);

  const auto first = [](I both) ABYSSAL_INLINE_LAMBDA { return I(U(both) << 16) >> 16; };
  const auto second = [&](I both) ABYSSAL_INLINE_LAMBDA { return (both - first(both)) >> 16; };
  // For codes that are 8 too high. Narrow sums may wrap around on their way from here.
  const auto start_for = [&](I both) ABYSSAL_INLINE_LAMBDA {
    if (!Isa::kNarrowSums) return -8 * (first(both) + second(both));
    return (-8 * first(both) & 0xFFFF) | I(U(-8 * second(both)) << 16);
  };
  const I starts = start_for(whole);
  const I half_starts = start_for(half);
  const F totals = __builtin_convertvector(first(whole) + second(whole), F) * scales;
  for (int64_t b = 0; b < count; ++b) {
    out[b].start = starts[b];
    out[b].scale = scales[b];
    out[b].half_start = half_starts[b];
    out[b].sum = totals[b];
  }
}

template <typename Isa>
void quantize(const float* x, int count, QuantizedBlock* out) {
  const int64_t whole = count / kBlockColumns;
  for (int64_t b = 0; b < whole; b += Isa::kLanes)
    quantize_blocks<Isa>(x + b * kBlockColumns, lesser<int64_t>(Isa::kLanes, whole - b), out + b);
  if (const int rest = count % kBlockColumns; rest > 0) {
    float padded[kBlockColumns] = {};
    __builtin_memcpy(padded, x + whole * kBlockColumns, rest * sizeof(float));
    quantize_blocks<Isa>(padded, 1, out + whole);
  }
}

}  // namespace abyssal::cpu
