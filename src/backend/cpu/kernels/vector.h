// Helpers over an instruction set `Isa`, which provides:
//
//   F, I, U                  compiler vectors of kLanes floats, int32s and uint32s
//   UnsignedBytes            the same size in bytes
//   kRegisters               how many of them there are
//   fma(a, b, c)             a * b + c, rounded once
//   widen_f16, widen_fp8     kLanes codes from memory as floats; FP8 comes out divided by 256
//   widen_alternate_fp8, interleave   see FloatFormat::PackedRun
//   nibbles(bytes, high)     one half of each byte
//   lookup<n>(slices, codes) for each byte, an entry of a LevelTable with n slices
//   gather<T>(table, memory) for each lane, the entry whose index is a T at 4 * lane
//   widen_u16, _u8, _i8      kLanes integers from memory as int32s
//   write_bytes(vectors, out) 32 int32s that fit, as int8s
//   widen_i8_pairs           twice as many as int16s
//   Halves                   on x86, a vector of int16s. These three go with it:
//   narrow(a, b)             the int32s of both, in order, as int16s
//   multiply_fractions(a, b) the int16s' products over 2^15, rounded
//   zip_halves(a, b, upper)  in each 128 bits, the lower or upper four int16s of both, in turns
//   dot_pairs(sums, a, b)    adds each lane's two int16 products to its int32 in `sums`
//   dot(sums, u8, i8)        adds each lane's four byte products to `sums`
//   kNarrowSums              whether a lane of `sums` is two int16s and not one int32
//   Sums, SignedSums         on x86, vectors of those
//   repeat_low_halves(lanes) with narrow sums, each lane's low int16 twice
//   widen_sums(sums, factor) each lane's total as an int32, times `factor`
//   round_to_bf16, dot_bf16  optional: two vectors as pairs of BF16; adds each lane's two products
//   permute(table, indices)  optional: for each byte, one of 64 entries. With it come the other
//                            byte operations of Avx512Vbmi
//   pin(vector)              keeps the compiler from reordering or dropping the work on it
//
// Every function in this folder is a template over `Isa`, which has internal linkage. Code built
// for one set therefore can't be picked by the linker to serve another. For the same reason kernels
// call no inline function from elsewhere, not even the standard library's; a test checks that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/vectorize.h"

#define ABYSSAL_INLINE_LAMBDA __attribute__((always_inline))
#define ABYSSAL_UNROLL _Pragma("GCC unroll 16")

namespace abyssal::cpu {

constexpr int kCacheLine = 64;
constexpr float kFp8Widening = 256;
constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.

template <typename Isa>
concept PermutesBytes = requires {
  &Isa::permute;
};

template <typename T>
ABYSSAL_INLINE T read(const void* memory) {
  T value;
  __builtin_memcpy(&value, memory, sizeof value);
  return value;
}

template <typename T>
ABYSSAL_INLINE void write(void* memory, T value) {
  __builtin_memcpy(memory, &value, sizeof value);
}

template <typename Vector, typename Scalar>
ABYSSAL_INLINE Vector splat(Scalar value) {
  return value - Vector{};  // Unlike adding zero, this is exact for -0 and so costs nothing.
}

template <typename T>
ABYSSAL_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
ABYSSAL_INLINE T greater(T a, T b) {
  return b > a ? b : a;
}

ABYSSAL_INLINE void prefetch(const std::byte* line) { __builtin_prefetch(line); }

template <typename I>
ABYSSAL_INLINE I lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<I>(kNumbers);
}

// In every lane.
template <typename I, int kDistance = sizeof(I) / 8>
ABYSSAL_INLINE I largest_lane(I x) {
  if constexpr (kDistance == 0) {
    return x;
  } else {
    const I other = [&]<int... kLane>(std::integer_sequence<int, kLane...>) ABYSSAL_INLINE_LAMBDA {
      return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
    }
    (std::make_integer_sequence<int, sizeof(I) / 4>{});
    return largest_lane<I, kDistance / 2>(greater(x, other));
  }
}

// Zero for a scale so small that its inverse would overflow.
template <typename T>
ABYSSAL_INLINE T inverse_of(T scale) {
  return scale > 0x1p-120F ? 1 / scale : T{};
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<count>) for a count from 1 to kMost.
template <int kMost, typename Body>
ABYSSAL_INLINE void with_constant(int count, const Body& body) {
  if (count == kMost) {
    body(Constant<kMost>{});
  } else if constexpr (kMost > 1) {
    with_constant<kMost - 1>(count, body);
  }
}

// e^x within 2 ulp, for x up to 80; NaN stays NaN. Below -60 it is exactly zero, which erases
// masked keys and keeps slow subnormal numbers out of the products that follow.
template <typename Isa, typename F = typename Isa::F, typename I = typename Isa::I>
ABYSSAL_INLINE F exp(F x) {
  const F bounded = greater(x, splat<F>(-61.0F));
  const F rounder = splat<F>(kRounder + 127);  // Leaves the biased exponent in the low bits.
  const F shifted = Isa::fma(bounded, splat<F>(1.44269504F), rounder);
  const F n = shifted - rounder;
  const F r = Isa::fma(n, splat<F>(2.12194440e-4F), Isa::fma(n, splat<F>(-0.693359375F), bounded));
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  F sum = splat<F>(1.0F / 5040);
  ABYSSAL_UNROLL
  for (const float coefficient : kTaylor) sum = Isa::fma(sum, r, splat<F>(coefficient));
  return x < -60.0F ? F{} : sum * F((I(shifted) & 0xFF) << 23);
}

}  // namespace abyssal::cpu
