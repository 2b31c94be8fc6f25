// AVX2 with FMA and F16C: Haswell, Zen and later. `Unit` is as in avx512.h.
#pragma once

#include <immintrin.h>

#include "backend/cpu/kernels/vector.h"

namespace abyssal::cpu {

template <typename Unit>
struct Avx2 {
  using F = float __attribute__((vector_size(32)));
  using I = int32_t __attribute__((vector_size(32)));
  using U = uint32_t __attribute__((vector_size(32)));
  using UnsignedBytes = uint8_t __attribute__((vector_size(32)));
  using Halves = int16_t __attribute__((vector_size(32)));
  using Sums = uint16_t __attribute__((vector_size(32)));
  using SignedSums = Halves;

  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  static constexpr bool kNarrowSums = true;

  template <typename Vector>
  ABYSSAL_INLINE static void pin(Vector& vector) {
    asm volatile("" : "+x"(vector));
  }

  ABYSSAL_INLINE static F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }

  ABYSSAL_INLINE static F widen_f16(const std::byte* codes) {
    return _mm256_cvtph_ps(read<__m128i>(codes));
  }

  // An E4M3 code, moved up to FP16's exponent with its sign kept, is its value over 256.
  ABYSSAL_INLINE static F widen_fp8(const std::byte* codes) {
    const __m128i words = _mm_cvtepi8_epi16(_mm_loadu_si64(codes));
    return _mm256_cvtph_ps(_mm_slli_epi16(words, 7) & _mm_set1_epi16(~0x4000));
  }

  // Of 16 codes, those at even or at odd places. Neither needs a shuffle.
  ABYSSAL_INLINE static F widen_alternate_fp8(const std::byte* codes, int odd) {
    const auto pairs = read<__m128i>(codes);
    const __m128i moved =
        odd == 1 ? _mm_srai_epi16(pairs, 1) : _mm_maddubs_epi16(_mm_set1_epi16(128), pairs);
    return _mm256_cvtph_ps(moved & _mm_set1_epi16(~0x407F));
  }

  // The same for two columns at once, as far as FP16.
  ABYSSAL_INLINE static void alternate_fp8_as_f16(const std::byte* codes, std::byte* out) {
    auto pairs = read<__m256i>(codes);
    pin(pairs);
    const __m256i kept = _mm256_set1_epi16(~0x407F);
    write(out, _mm256_maddubs_epi16(_mm256_set1_epi16(128), pairs) & kept);
    write(out + sizeof pairs, _mm256_srai_epi16(pairs, 1) & kept);
  }

  ABYSSAL_INLINE static void interleave(F* rows) {
    const F even = rows[0];
    rows[0] = __builtin_shufflevector(even, rows[1], 0, 8, 1, 9, 2, 10, 3, 11);
    rows[1] = __builtin_shufflevector(even, rows[1], 4, 12, 5, 13, 6, 14, 7, 15);
  }

  ABYSSAL_INLINE static I nibbles(I bytes, bool high) {
    return (high ? bytes >> 4 : bytes) & 0x0F0F0F0F;
  }

  template <int kSlices>
  ABYSSAL_INLINE static I lookup(const uint8_t (*slices)[kCacheLine], I codes) {
    if constexpr (kSlices == 1) {
      return I(_mm256_shuffle_epi8(read<__m256i>(slices), __m256i(codes)));
    } else {
      return I(_mm256_blendv_epi8(__m256i(lookup<kSlices / 2>(slices, codes)),
                                  __m256i(lookup<kSlices / 2>(slices + kSlices / 2, codes)),
                                  __m256i(U(codes) << (kSlices == 2 ? 3 : 2))));
    }
  }

  // The gather instruction is slower on AMD's processors, and on Intel's since Downfall's
  // mitigation.
  template <typename Index>
  ABYSSAL_INLINE static I gather(const uint32_t* table, const std::byte* indices) {
    const auto entry = [&](int64_t lane) ABYSSAL_INLINE_LAMBDA {
      return static_cast<int>(table[read<Index>(indices + 4 * lane)]);
    };
    const auto four = [&](int first) ABYSSAL_INLINE_LAMBDA {
      const __m128i two = _mm_insert_epi32(_mm_cvtsi32_si128(entry(first)), entry(first + 1), 1);
      return _mm_insert_epi32(_mm_insert_epi32(two, entry(first + 2), 2), entry(first + 3), 3);
    };
    return I(_mm256_set_m128i(four(4), four(0)));
  }

  ABYSSAL_INLINE static I repeat_low_halves(I lanes) {
    constexpr I kOrder = {0x01000100, 0x05040504, 0x09080908, 0x0D0C0D0C,
                          0x01000100, 0x05040504, 0x09080908, 0x0D0C0D0C};
    return I(_mm256_shuffle_epi8(__m256i(lanes), __m256i(kOrder)));
  }

  ABYSSAL_INLINE static I widen_u8(const std::byte* codes) {
    return I(_mm256_cvtepu8_epi32(_mm_loadu_si64(codes)));
  }

  ABYSSAL_INLINE static I widen_u16(const std::byte* codes) {
    return I(_mm256_cvtepu16_epi32(read<__m128i>(codes)));
  }

  ABYSSAL_INLINE static I widen_i8(const std::byte* codes) {
    return I(_mm256_cvtepi8_epi32(_mm_loadu_si64(codes)));
  }

  ABYSSAL_INLINE static I widen_i8_pairs(const std::byte* codes) {
    return I(_mm256_cvtepi8_epi16(read<__m128i>(codes)));
  }

  ABYSSAL_INLINE static I narrow(I a, I b) {
    const __m256i packed = _mm256_packs_epi32(__m256i(a), __m256i(b));
    return I(__builtin_shufflevector(packed, packed, 0, 2, 1, 3));
  }

  ABYSSAL_INLINE static void write_bytes(const I* values, int8_t* out) {
    const I bytes =
        I(_mm256_packs_epi16(_mm256_packs_epi32(__m256i(values[0]), __m256i(values[1])),
                             _mm256_packs_epi32(__m256i(values[2]), __m256i(values[3]))));
    write(out, __builtin_shufflevector(bytes, bytes, 0, 4, 1, 5, 2, 6, 3, 7));
  }

  ABYSSAL_INLINE static I multiply_fractions(I a, I b) {
    return I(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
  }

  ABYSSAL_INLINE static I zip_halves(I a, I b, bool upper) {
    return I(upper ? _mm256_unpackhi_epi16(__m256i(a), __m256i(b))
                   : _mm256_unpacklo_epi16(__m256i(a), __m256i(b)));
  }

  ABYSSAL_INLINE static I dot_pairs(I sums, I a, I b) {
    return I(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b))));
  }

  ABYSSAL_INLINE static I dot(I sums, I weights, I inputs) {
    return I(
        _mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
  }

  ABYSSAL_INLINE static I widen_sums(I sums, int16_t factor) {
    return I(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(factor)));
  }
};

// Alder Lake, Sierra Forest and later, which lack AVX-512.
template <typename Unit>
struct AvxVnni : Avx2<Unit> {
  using I = typename Avx2<Unit>::I;
  using Sums = I;
  using SignedSums = I;

  static constexpr bool kNarrowSums = false;

  ABYSSAL_INLINE static I dot_pairs(I sums, I a, I b) {
    return I(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
  }

  ABYSSAL_INLINE static I dot(I sums, I weights, I inputs) {
    return I(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
  }

  ABYSSAL_INLINE static I widen_sums(I sums, int16_t factor) { return sums * int32_t{factor}; }
};

}  // namespace abyssal::cpu
