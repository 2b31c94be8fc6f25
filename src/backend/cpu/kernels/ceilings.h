// Loops that do nothing but use one resource, against which the real kernels are measured.
#pragma once

#include "backend/cpu/kernels/integer_product.h"

namespace abyssal::cpu {

template <typename Isa>
int64_t float_peak_loop(int64_t iterations) {
  using F = typename Isa::F;
  constexpr int kChains = 12;
  F sums[kChains] = {};
  F operand{};
  for (int64_t i = 0; i < iterations; ++i) {
    Isa::pin(operand);
    ABYSSAL_UNROLL
    for (F& sum : sums) {
      sum = Isa::fma(operand, operand, sum);
      Isa::pin(sum);
    }
  }
  return iterations * kChains * Isa::kLanes;
}

// How many times a plain dot()'s multiply-adds an instruction set's does.
template <typename Isa>
constexpr int kDotDepth = requires {
  &Isa::multiply_matrices;
}
? 2 : 1;

// The arithmetic of a q4 product, scaling included, without its loads and unpacking.
template <typename Isa>
int64_t integer_peak_loop(int64_t iterations) {
  using F = typename Isa::F;
  using I = typename Isa::I;
  constexpr int kChains = Isa::kRegisters * 3 / 8;
  F totals[kChains] = {};
  I operand{};
  for (int64_t i = 0; i < iterations; ++i) {
    I sums[kChains] = {};
    ABYSSAL_UNROLL
    for (int quad = 0; quad < kQuads / kDotDepth<Isa>; ++quad) {
      ABYSSAL_UNROLL
      for (I& sum : sums) {
        Isa::pin(operand);
        sum = Isa::dot(sum, operand, operand);
        Isa::pin(sum);
      }
    }
    ABYSSAL_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      Isa::pin(operand);
      totals[chain] = Isa::fma(__builtin_convertvector(Isa::widen_sums(sums[chain], 1), F),
                               F(operand) * F(operand), totals[chain]);
      Isa::pin(totals[chain]);
    }
  }
  return iterations * kChains * Isa::kLanes * kBlockColumns;
}

// The least arithmetic that sums products of two whole bytes, with no scaling. Without a fused dot
// product, each pair of them fills 16 bits and must be widened at once.
template <typename Isa>
int64_t byte_peak_loop(int64_t iterations) {
  using I = typename Isa::I;
  constexpr int kChains = 12;
  I sums[kChains] = {};
  I operand{};
  for (int64_t i = 0; i < iterations; ++i) {
    ABYSSAL_UNROLL
    for (I& sum : sums) {
      Isa::pin(operand);
      sum = Isa::kNarrowSums ? sum + Isa::widen_sums(Isa::dot(I{}, operand, operand), 1)
                             : Isa::dot(sum, operand, operand);
      Isa::pin(sum);
    }
  }
  return iterations * kChains * Isa::kLanes * 4 * kDotDepth<Isa>;
}

template <typename Isa, int kStreams>
int64_t read_streams(const std::byte* memory, int64_t bytes, bool prefetching) {
  using I = typename Isa::I;

  constexpr int kSkew = 69 * kCacheLine;  // Keeps the streams out of each other's cache sets.
  const int64_t stream_bytes = bytes / kStreams - kSkew;
  for (int64_t at = 0; at < stream_bytes; at += kCacheLine) {
    ABYSSAL_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const std::byte* line = memory + stream * stream_bytes + at;
      if (prefetching) prefetch(line + kPrefetchAhead<kStreams>);
      I first = read<I>(line);
      Isa::pin(first);
    }
  }
  return kStreams * stream_bytes;
}

// Which way is fastest depends on the processor.
template <typename Isa>
int64_t read_loop(const std::byte* memory, int64_t bytes, int way) {
  if (way % 3 == 2) return read_streams<Isa, 2>(memory, bytes, true);
  return read_streams<Isa, 4>(memory, bytes, way % 3 == 1);
}

}  // namespace abyssal::cpu
