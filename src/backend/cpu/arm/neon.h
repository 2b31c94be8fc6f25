// NEON, which every aarch64 processor has. `Unit` is as in x86/avx512.h.
#pragma once

#include <arm_neon.h>

#include "backend/cpu/kernels/vector.h"

namespace abyssal::cpu {

template <typename Unit>
struct Neon {
  using F = float32x4_t;
  using I = int32x4_t;
  using U = uint32x4_t;
  using Bytes = int8x16_t;
  using UnsignedBytes = uint8x16_t;

  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 32;
  static constexpr bool kNarrowSums = false;
  static constexpr bool kHasDot = false;
  static constexpr bool kHasMatrices = false;

  template <typename Vector>
  ABYSSAL_INLINE static void pin(Vector& vector) {
    asm volatile("" : "+w"(vector));
  }

  ABYSSAL_INLINE static F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }

  ABYSSAL_INLINE static F widen_f16(const std::byte* codes) {
    return vcvt_f32_f16(read<float16x4_t>(codes));
  }

  // An E4M3 code, moved up to FP16's exponent with its sign kept, is its value over 256.
  ABYSSAL_INLINE static F widen_fp8(const std::byte* codes) {
    const int16x4_t words = vget_low_s16(vshll_n_s8(four_bytes(codes), 7));
    return vcvt_f32_f16(float16x4_t(words & vdup_n_s16(~0x4000)));
  }

  // Of 16 codes: the first four at even places, those at odd ones, and then the same of the rest.
  ABYSSAL_INLINE static F widen_alternate_fp8(const std::byte* codes, int part) {
    const auto pairs = read<int16x8_t>(codes);
    const auto moved =
        float16x8_t((part % 2 == 1 ? pairs : pairs << 8) >> 1 & vdupq_n_s16(~0x407F));
    return part < 2 ? vcvt_f32_f16(vget_low_f16(moved)) : vcvt_high_f32_f16(moved);
  }

  ABYSSAL_INLINE static void interleave(F* rows) {
    for (int i = 0; i < 4; i += 2) {
      const F even = rows[i];
      rows[i] = vzip1q_f32(even, rows[i + 1]);
      rows[i + 1] = vzip2q_f32(even, rows[i + 1]);
    }
  }

  ABYSSAL_INLINE static I nibbles(I bytes, bool high) {
    return I(high ? uint8x16_t(bytes) >> 4 : uint8x16_t(bytes) & 15);
  }

  template <int kSlices>
  ABYSSAL_INLINE static I lookup(const uint8_t (*slices)[kCacheLine], I codes) {
    const auto slice = [&](int i) ABYSSAL_INLINE_LAMBDA { return read<uint8x16_t>(slices[i]); };
    if constexpr (kSlices == 1) return I(vqtbl1q_u8(slice(0), uint8x16_t(codes)));
    if constexpr (kSlices == 2) return I(vqtbl2q_u8({slice(0), slice(1)}, uint8x16_t(codes)));
    return I(vqtbl4q_u8({slice(0), slice(1), slice(2), slice(3)}, uint8x16_t(codes)));
  }

  template <typename Index>
  ABYSSAL_INLINE static I gather(const uint32_t* table, const std::byte* indices) {
    const auto entry = [&](int64_t lane)
                           ABYSSAL_INLINE_LAMBDA { return table[read<Index>(indices + 4 * lane)]; };
    return I(U{entry(0), entry(1), entry(2), entry(3)});
  }

  ABYSSAL_INLINE static I widen_u8(const std::byte* codes) {
    return I(vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(four_bytes(codes))))));
  }

  ABYSSAL_INLINE static I widen_u16(const std::byte* codes) {
    return I(vmovl_u16(read<uint16x4_t>(codes)));
  }

  ABYSSAL_INLINE static I widen_i8(const std::byte* codes) {
    return vmovl_s16(vget_low_s16(vmovl_s8(four_bytes(codes))));
  }

  // Only for the ceilings, to which signs and lanes are all the same.
  ABYSSAL_INLINE static I dot(I sums, I a, I b) {
    const int16x8_t low = vmull_s8(vget_low_s8(Bytes(a)), vget_low_s8(Bytes(b)));
    return vpadalq_s16(sums, vmlal_high_s8(low, Bytes(a), Bytes(b)));
  }

  ABYSSAL_INLINE static void write_bytes(const I* values, int8_t* out) {
    for (const I* four = values; four != values + 8; four += 4, out += 16) {
      write(out, vuzp1q_s8(int8x16_t(vuzp1q_s16(int16x8_t(four[0]), int16x8_t(four[1]))),
                           int8x16_t(vuzp1q_s16(int16x8_t(four[2]), int16x8_t(four[3])))));
    }
  }

  ABYSSAL_INLINE static I widen_sums(I sums, int16_t factor) { return sums * int32_t{factor}; }

 private:
  ABYSSAL_INLINE static int8x8_t four_bytes(const std::byte* codes) {
    return int8x8_t(vdup_n_u32(read<uint32_t>(codes)));
  }
};

}  // namespace abyssal::cpu
