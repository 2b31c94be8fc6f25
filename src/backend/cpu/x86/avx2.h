// AVX2 with FMA and F16C: Haswell, Zen and later. `Unit` is as in avx512.h.
#pragma once

#include <immintrin.h>

#include "backend/cpu/kernels/vector.h"

namespace abyssal::cpu {

template <typename Unit>
struct Avx2 {
  using F = float __attribute__((vector_size(32)));
  using I = int32_t __attribute__((vector_size(32)));
  using Sums = uint16_t __attribute__((vector_size(32)));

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

  ABYSSAL_INLINE static void interleave(F* rows) {
    const F even = rows[0];
    rows[0] = __builtin_shufflevector(even, rows[1], 0, 8, 1, 9, 2, 10, 3, 11);
    rows[1] = __builtin_shufflevector(even, rows[1], 4, 12, 5, 13, 6, 14, 7, 15);
  }

  ABYSSAL_INLINE static I nibbles(I bytes, bool high) {
    return (high ? bytes >> 4 : bytes) & 0x0F0F0F0F;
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
