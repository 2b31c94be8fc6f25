// AVX-512 F, BW, DQ and VL: Skylake servers, Zen 4 and later. `Unit` is a type of the including
// file's own, which gives everything built from these internal linkage.
#pragma once

#include <immintrin.h>

#include "backend/cpu/x86/avx2.h"

namespace abyssal::cpu {

template <typename Unit>
struct Avx512 {
  using F = float __attribute__((vector_size(64)));
  using I = int32_t __attribute__((vector_size(64)));
  using U = uint32_t __attribute__((vector_size(64)));
  using UnsignedBytes = uint8_t __attribute__((vector_size(64)));
  using Halves = int16_t __attribute__((vector_size(64)));
  using Sums = uint16_t __attribute__((vector_size(64)));
  using SignedSums = Halves;

  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  static constexpr bool kNarrowSums = true;

  template <typename Vector>
  ABYSSAL_INLINE static void pin([[maybe_unused]] Vector& vector) {
#ifdef __AVX512F__  // The tests' stand-in has no such registers.
    asm volatile("" : "+v"(vector));
#endif
  }

  ABYSSAL_INLINE static F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }

  ABYSSAL_INLINE static F widen_f16(const std::byte* codes) {
    return _mm512_cvtph_ps(read<__m256i>(codes));
  }

  // An E4M3 code, moved up to FP16's exponent with its sign kept, is its value over 256.
  ABYSSAL_INLINE static F widen_fp8(const std::byte* codes) {
    const __m256i words = _mm256_cvtepi8_epi16(read<__m128i>(codes));
    return _mm512_cvtph_ps(_mm256_slli_epi16(words, 7) & _mm256_set1_epi16(~0x4000));
  }

  // Of 16 codes, those at even places and then those at odd ones. Only the last step shuffles.
  ABYSSAL_INLINE static F widen_alternate_fp8(const std::byte* codes, int /*vector*/) {
    const __m256i factors = _mm256_set_m128i(_mm_set1_epi16(INT16_MIN), _mm_set1_epi16(128));
    const __m256i words =
        _mm256_maddubs_epi16(factors, _mm256_broadcastsi128_si256(read<__m128i>(codes)));
    return _mm512_cvtph_ps(words & _mm256_set1_epi16(~0x4000));
  }

  ABYSSAL_INLINE static void interleave(F* rows) {
    *rows =
        __builtin_shufflevector(*rows, *rows, 0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
  }

  ABYSSAL_INLINE static I nibbles(I bytes, bool high) {
    return (high ? bytes >> 4 : bytes) & 0x0F0F0F0F;
  }

  template <int kSlices>
  ABYSSAL_INLINE static I lookup(const uint8_t (*slices)[kCacheLine], I codes) {
    if constexpr (kSlices == 1) {
      return I(_mm512_shuffle_epi8(read<__m512i>(slices), __m512i(codes)));
    } else {
      const __mmask64 upper =
          _mm512_test_epi8_mask(__m512i(codes), __m512i(splat<I>(kSlices * 0x08080808)));
      return I(_mm512_mask_blend_epi8(upper, __m512i(lookup<kSlices / 2>(slices, codes)),
                                      __m512i(lookup<kSlices / 2>(slices + kSlices / 2, codes))));
    }
  }

  template <typename Index>
  ABYSSAL_INLINE static I gather(const uint32_t* table, const std::byte* indices) {
    const auto low = __m256i(Avx2<Unit>::template gather<Index>(table, indices));
    const auto high = __m256i(Avx2<Unit>::template gather<Index>(table, indices + sizeof low));
    return I(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
  }

  ABYSSAL_INLINE static I repeat_low_halves(I lanes) {
    constexpr I kOrder = {0x01000100, 0x05040504, 0x09080908, 0x0D0C0D0C, 0x01000100, 0x05040504,
                          0x09080908, 0x0D0C0D0C, 0x01000100, 0x05040504, 0x09080908, 0x0D0C0D0C,
                          0x01000100, 0x05040504, 0x09080908, 0x0D0C0D0C};
    return I(_mm512_shuffle_epi8(__m512i(lanes), __m512i(kOrder)));
  }

  ABYSSAL_INLINE static I widen_u8(const std::byte* codes) {
    return I(_mm512_cvtepu8_epi32(read<__m128i>(codes)));
  }

  ABYSSAL_INLINE static I widen_u16(const std::byte* codes) {
    return I(_mm512_cvtepu16_epi32(read<__m256i>(codes)));
  }

  ABYSSAL_INLINE static I widen_i8(const std::byte* codes) {
    return I(_mm512_cvtepi8_epi32(read<__m128i>(codes)));
  }

  ABYSSAL_INLINE static I widen_i8_pairs(const std::byte* codes) {
    return I(_mm512_cvtepi8_epi16(read<__m256i>(codes)));
  }

  ABYSSAL_INLINE static I narrow(I a, I b) {
    const __m512i packed = _mm512_packs_epi32(__m512i(a), __m512i(b));
    return I(__builtin_shufflevector(packed, packed, 0, 2, 4, 6, 1, 3, 5, 7));
  }

  ABYSSAL_INLINE static void write_bytes(const I* values, int8_t* out) {
    using Bytes = int8_t __attribute__((vector_size(32)));
    write(out, __builtin_convertvector(Halves(narrow(values[0], values[1])), Bytes));
  }

  ABYSSAL_INLINE static I multiply_fractions(I a, I b) {
    return I(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
  }

  ABYSSAL_INLINE static I zip_halves(I a, I b, bool upper) {
    return I(upper ? _mm512_unpackhi_epi16(__m512i(a), __m512i(b))
                   : _mm512_unpacklo_epi16(__m512i(a), __m512i(b)));
  }

  ABYSSAL_INLINE static I dot_pairs(I sums, I a, I b) {
    return I(_mm512_add_epi32(__m512i(sums), _mm512_madd_epi16(__m512i(a), __m512i(b))));
  }

  ABYSSAL_INLINE static I dot(I sums, I weights, I inputs) {
    return I(
        _mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(weights), __m512i(inputs))));
  }

  ABYSSAL_INLINE static I widen_sums(I sums, int16_t factor) {
    return I(_mm512_madd_epi16(__m512i(sums), __m512i(splat<I>(factor * 0x10001))));
  }
};

// Cascade Lake, Zen 4 and later.
template <typename Unit>
struct Avx512Vnni : Avx512<Unit> {
  using I = typename Avx512<Unit>::I;
  using Sums = I;
  using SignedSums = I;

  static constexpr bool kNarrowSums = false;

  ABYSSAL_INLINE static I dot_pairs(I sums, I a, I b) {
    return I(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
  }

  ABYSSAL_INLINE static I dot(I sums, I weights, I inputs) {
    return I(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
  }

  ABYSSAL_INLINE static I widen_sums(I sums, int16_t factor) { return sums * int32_t{factor}; }
};

// Ice Lake, Zen 4 and later.
template <typename Unit>
struct Avx512Vbmi : Avx512Vnni<Unit> {
  using U = typename Avx512<Unit>::U;

  ABYSSAL_INLINE static U permute(const uint8_t* table, U indices) {
    return U(_mm512_permutexvar_epi8(__m512i(indices), read<__m512i>(table)));
  }

  ABYSSAL_INLINE static __mmask64 equal_bytes(U bytes, int value) {
    return _mm512_cmpeq_epi8_mask(__m512i(bytes), __m512i(splat<U>(value * 0x01010101U)));
  }

  // From 128 entries. The other bytes keep their indices.
  ABYSSAL_INLINE static U permute_where(__mmask64 where, U low, U high, U indices) {
    return U(_mm512_mask2_permutex2var_epi8(__m512i(low), __m512i(indices), where, __m512i(high)));
  }

  // In each lane, two bytes of each vector in turns.
  ABYSSAL_INLINE static U zip_bytes(U first, U second, bool upper) {
    constexpr U kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const U order = kLane * 0x04040404 + (upper ? 0x43034202 : 0x41014000);
    return U(_mm512_permutex2var_epi8(__m512i(first), __m512i(order), __m512i(second)));
  }

  // Byte i of a lane starts at the lane's bit that byte i of `starts` names.
  ABYSSAL_INLINE static U bytes_from(U lanes, uint32_t starts) {
    constexpr U kOdd = {0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1};
    return U(_mm512_multishift_epi64_epi8(__m512i(kOdd * 0x20202020 + starts), __m512i(lanes)));
  }

  ABYSSAL_INLINE static U select_bits(uint32_t mask, U where_set, U elsewhere) {
    return U(_mm512_ternarylogic_epi32(__m512i(where_set), __m512i(elsewhere),
                                       __m512i(splat<U>(mask)), 0xE4));
  }
};

// Cooper Lake, Zen 4 and later.
template <typename Unit>
struct Avx512Bf16 : Avx512<Unit> {
  using F = typename Avx512<Unit>::F;
  using I = typename Avx512<Unit>::I;

  ABYSSAL_INLINE static I round_to_bf16(F first, F second) {
    return I(_mm512_cvtne2ps_pbh(second, first));
  }

  ABYSSAL_INLINE static F dot_bf16(F sums, I a, I b) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }
};

}  // namespace abyssal::cpu
