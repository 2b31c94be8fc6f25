// Loops that do nothing but use one resource, against which the real kernels are measured.
#pragma once

#include "backend/cpu/kernels/integer_product.h"

namespace abyssal::cpu {

// Repeats sum = step(sum, operand), in enough chains to hide its latency. Returns the lanes done.
template <typename Isa, typename Vector>
ABYSSAL_INLINE int64_t repeat_step(int64_t iterations, const auto& step) {
  constexpr int kChains = 12;
  Vector sums[kChains] = {};
  Vector operand{};
  for (int64_t i = 0; i < iterations; ++i) {
    ABYSSAL_UNROLL
    for (Vector& sum : sums) {
      Isa::pin(operand);
      sum = step(sum, operand);
      Isa::pin(sum);
    }
  }
  return iterations * kChains * Isa::kLanes;
}

template <typename Isa, typename F = typename Isa::F>
int64_t float_peak_loop(int64_t iterations) {
  return repeat_step<Isa, F>(iterations,
                             [](F sum, F x) ABYSSAL_INLINE_LAMBDA { return Isa::fma(x, x, sum); });
}

template <typename Isa, typename F = typename Isa::F, typename I = typename Isa::I>
int64_t bf16_peak_loop(int64_t iterations) {
  return 2 * repeat_step<Isa, F>(iterations, [](F sum, F x) ABYSSAL_INLINE_LAMBDA {
           return Isa::dot_bf16(sum, I(x), I(x));
         });
}

template <typename Isa, typename I = typename Isa::I>
int64_t pair_peak_loop(int64_t iterations) {
  return 2 * repeat_step<Isa, I>(iterations, [](I sum, I x) ABYSSAL_INLINE_LAMBDA {
           return Isa::dot_pairs(sum, x, x);
         });
}

// What is left for the vector unit when a matrix unit sums each block.
template <typename Isa, typename F = typename Isa::F, typename I = typename Isa::I>
int64_t scaling_peak_loop(int64_t iterations) {
  return kBlockColumns * repeat_step<Isa, F>(iterations, [](F sum, F x) ABYSSAL_INLINE_LAMBDA {
           return Isa::fma(__builtin_convertvector(I(x), F), x * x, sum);
         });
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
template <typename Isa, typename I = typename Isa::I>
int64_t byte_peak_loop(int64_t iterations) {
  return 4 * kDotDepth<Isa> * repeat_step<Isa, I>(iterations, [](I sum, I x) ABYSSAL_INLINE_LAMBDA {
           return Isa::kNarrowSums ? sum + Isa::widen_sums(Isa::dot(I{}, x, x), 1)
                                   : Isa::dot(sum, x, x);
         });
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
