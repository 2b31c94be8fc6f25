// Exact stand-ins, made of AVX2 halves or plain loops, for the 512-bit and VNNI intrinsics that the
// kernels use. Everything else in them is compiler vector code, which builds at any width.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <type_traits>

namespace stand_in {

template <typename Whole, typename Half>
union Halves {
  Whole whole;
  Half half[2];
};

// Applies an operation on half-width vectors to each half of its operands.
template <typename Result, typename Half, typename Operation, typename... Operands>
static inline Result by_halves(Operation operation, Operands... operands) {
  Halves<Result, decltype(operation(Halves<Operands, Half>{operands}.half[0]...))> result;
  result.half[0] = operation(Halves<Operands, Half>{operands}.half[0]...);
  result.half[1] = operation(Halves<Operands, Half>{operands}.half[1]...);
  return result.whole;
}

using Floats = float __attribute__((vector_size(32)));
using Integers = long long __attribute__((vector_size(32)));
using Integers128 = long long __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(32)));
using WideWords = int32_t __attribute__((vector_size(64)));
using WideFloats = float __attribute__((vector_size(64)));
using WideIntegers = long long __attribute__((vector_size(64)));

static inline WideFloats fmadd_ps(WideFloats a, WideFloats b, WideFloats c) {
  return by_halves<WideFloats, Floats>([](auto... v) -> Floats { return _mm256_fmadd_ps(v...); }, a,
                                       b, c);
}

static inline WideFloats cvtph_ps(Integers a) {
  return by_halves<WideFloats, Integers128>([](auto v) -> Floats { return _mm256_cvtph_ps(v); }, a);
}

static inline WideIntegers cvtepu16_epi32(Integers a) {
  return by_halves<WideIntegers, Integers128>(
      [](auto v) -> Integers { return _mm256_cvtepu16_epi32(v); }, a);
}

static inline WideIntegers cvtepi8_epi32(Integers128 a) {
  return by_halves<WideIntegers, long long>(
      [](auto v) -> Integers { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(v)); }, a);
}

static inline WideIntegers cvtepu8_epi32(Integers128 a) {
  return by_halves<WideIntegers, long long>(
      [](auto v) -> Integers { return _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(v)); }, a);
}

static inline WideIntegers shuffle_epi8(WideIntegers a, WideIntegers b) {
  return by_halves<WideIntegers, Integers>(
      [](auto... v) -> Integers { return _mm256_shuffle_epi8(v...); }, a, b);
}

static inline WideIntegers castsi256_si512(Integers a) {
  return Halves<WideIntegers, Integers>{.half = {a}}.whole;
}

static inline WideIntegers inserti64x4(WideIntegers a, Integers b, int half) {
  Halves<WideIntegers, Integers> result{a};
  result.half[half] = b;
  return result.whole;
}

using WideBytes = uint8_t __attribute__((vector_size(64)));

[[gnu::noinline]] static inline uint64_t test_epi8_mask(WideIntegers a, WideIntegers b) {
  const auto both = WideBytes(a & b);
  uint64_t mask = 0;
  for (int i = 0; i < 64; ++i) mask |= uint64_t{both[i] != 0} << i;
  return mask;
}

[[gnu::noinline]] static inline WideIntegers mask_blend_epi8(uint64_t mask, WideIntegers a,
                                                             WideIntegers b) {
  auto result = WideBytes(a);
  for (int i = 0; i < 64; ++i) {
    if ((mask >> i & 1) == 1) result[i] = WideBytes(b)[i];
  }
  return WideIntegers(result);
}

[[gnu::noinline]] static inline uint64_t cmpeq_epi8_mask(WideIntegers a, WideIntegers b) {
  return ~test_epi8_mask(a ^ b, a ^ b);
}

[[gnu::noinline]] static inline WideIntegers mask2_permutex2var_epi8(WideIntegers low,
                                                                     WideIntegers indices,
                                                                     uint64_t mask,
                                                                     WideIntegers high) {
  const WideBytes table[] = {WideBytes(low), WideBytes(high)};
  auto result = WideBytes(indices);
  for (int i = 0; i < 64; ++i) {
    if ((mask >> i & 1) == 1) result[i] = table[result[i] >> 6 & 1][result[i] & 63];
  }
  return WideIntegers(result);
}

static inline WideIntegers permutex2var_epi8(WideIntegers low, WideIntegers indices,
                                             WideIntegers high) {
  return mask2_permutex2var_epi8(low, indices, UINT64_MAX, high);
}

static inline WideIntegers permutexvar_epi8(WideIntegers indices, WideIntegers table) {
  return permutex2var_epi8(table, indices, table);
}

[[gnu::noinline]] static inline WideIntegers multishift_epi64_epi8(WideIntegers starts,
                                                                   WideIntegers data) {
  auto result = WideBytes(starts);
  for (int i = 0; i < 64; ++i) {
    const auto word = static_cast<uint64_t>(data[i / 8]);
    result[i] = word >> (result[i] & 63) | word << (-result[i] & 63);
  }
  return WideIntegers(result);
}

static inline WideIntegers ternarylogic_epi32(WideIntegers a, WideIntegers b, WideIntegers c,
                                              int truth) {
  WideIntegers result{};
  for (int row = 0; row < 8; ++row) {
    if ((truth >> row & 1) == 1)
      result |= (row >= 4 ? a : ~a) & (row % 4 >= 2 ? b : ~b) & (row % 2 == 1 ? c : ~c);
  }
  return result;
}

static inline WideIntegers add_epi16(WideIntegers a, WideIntegers b) {
  return by_halves<WideIntegers, Integers>(
      [](auto... v) -> Integers { return _mm256_add_epi16(v...); }, a, b);
}

static inline WideIntegers add_epi32(WideIntegers a, WideIntegers b) {
  return by_halves<WideIntegers, Integers>(
      [](auto... v) -> Integers { return _mm256_add_epi32(v...); }, a, b);
}

static inline WideIntegers maddubs_epi16(WideIntegers a, WideIntegers b) {
  return by_halves<WideIntegers, Integers>(
      [](auto... v) -> Integers { return _mm256_maddubs_epi16(v...); }, a, b);
}

static inline WideIntegers madd_epi16(WideIntegers a, WideIntegers b) {
  return by_halves<WideIntegers, Integers>(
      [](auto... v) -> Integers { return _mm256_madd_epi16(v...); }, a, b);
}

static inline WideIntegers packs_epi32(WideIntegers a, WideIntegers b) {
  return by_halves<WideIntegers, Integers>(
      [](auto... v) -> Integers { return _mm256_packs_epi32(v...); }, a, b);
}

static inline WideIntegers mulhrs_epi16(WideIntegers a, WideIntegers b) {
  return by_halves<WideIntegers, Integers>(
      [](auto... v) -> Integers { return _mm256_mulhrs_epi16(v...); }, a, b);
}

static inline WideIntegers unpacklo_epi16(WideIntegers a, WideIntegers b) {
  return by_halves<WideIntegers, Integers>(
      [](auto... v) -> Integers { return _mm256_unpacklo_epi16(v...); }, a, b);
}

static inline WideIntegers unpackhi_epi16(WideIntegers a, WideIntegers b) {
  return by_halves<WideIntegers, Integers>(
      [](auto... v) -> Integers { return _mm256_unpackhi_epi16(v...); }, a, b);
}

// Unlike maddubs it never saturates, so each of the four byte positions is widened first.
template <typename Vector>
static inline Vector dpbusd_epi32(Vector sums, Vector unsigned_bytes, Vector signed_bytes) {
  using Lanes = std::conditional_t<sizeof(Vector) == 64, WideWords, Words>;
  auto totals = Lanes(sums);
  for (int shift = 0; shift < 32; shift += 8) {
    totals += (Lanes(unsigned_bytes) >> shift & 255) *
              (((Lanes(signed_bytes) >> shift & 255) ^ 128) - 128);
  }
  return Vector(totals);
}

static inline WideIntegers cvtepi8_epi16(Integers a) {
  return by_halves<WideIntegers, Integers128>(
      [](auto v) -> Integers { return _mm256_cvtepi8_epi16(v); }, a);
}

static inline Integers dpwssd_256(Integers sums, Integers a, Integers b) {
  return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
}

static inline WideIntegers dpwssd_epi32(WideIntegers sums, WideIntegers a, WideIntegers b) {
  return add_epi32(sums, madd_epi16(a, b));
}

// The two BF16 operations are exact but for subnormal numbers, which the real ones take as zero.
using WideBf16 = uint16_t __attribute__((vector_size(64)));

static inline WideBf16 cvtne2ps_pbh(WideFloats second, WideFloats first) {
  WideBf16 rounded;
  for (int i = 0; i < 32; ++i) {
    const auto bits = __builtin_bit_cast(uint32_t, i < 16 ? first[i] : second[i - 16]);
    const bool is_nan = (bits & INT32_MAX) > 0x7F800000;
    rounded[i] = (is_nan ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return rounded;
}

static inline WideFloats dpbf16_ps(WideFloats sums, WideBf16 a, WideBf16 b) {
  sums = fmadd_ps(WideFloats(WideWords(a) & ~0xFFFF), WideFloats(WideWords(b) & ~0xFFFF), sums);
  return fmadd_ps(WideFloats(WideWords(a) << 16), WideFloats(WideWords(b) << 16), sums);
}

}  // namespace stand_in

// NOLINTBEGIN(bugprone-reserved-identifier)
#define _mm512_fmadd_ps stand_in::fmadd_ps
#define _mm512_cvtph_ps stand_in::cvtph_ps
#define _mm512_cvtepu16_epi32 stand_in::cvtepu16_epi32
#define _mm512_cvtepi8_epi32 stand_in::cvtepi8_epi32
#define _mm512_cvtepu8_epi32 stand_in::cvtepu8_epi32
#define _mm512_shuffle_epi8 stand_in::shuffle_epi8
#define _mm512_castsi256_si512 stand_in::castsi256_si512
#undef _mm512_inserti64x4
#define _mm512_inserti64x4 stand_in::inserti64x4
#define _mm512_test_epi8_mask stand_in::test_epi8_mask
#undef _mm512_mask_blend_epi8
#define _mm512_mask_blend_epi8 stand_in::mask_blend_epi8
#undef _mm512_cmpeq_epi8_mask
#define _mm512_cmpeq_epi8_mask stand_in::cmpeq_epi8_mask
#define _mm512_mask2_permutex2var_epi8 stand_in::mask2_permutex2var_epi8
#define _mm512_permutex2var_epi8 stand_in::permutex2var_epi8
#define _mm512_permutexvar_epi8 stand_in::permutexvar_epi8
#define _mm512_multishift_epi64_epi8 stand_in::multishift_epi64_epi8
#undef _mm512_ternarylogic_epi32
#define _mm512_ternarylogic_epi32 stand_in::ternarylogic_epi32
#define _mm512_add_epi16 stand_in::add_epi16
#define _mm512_add_epi32 stand_in::add_epi32
#define _mm512_maddubs_epi16 stand_in::maddubs_epi16
#define _mm512_madd_epi16 stand_in::madd_epi16
#define _mm512_packs_epi32 stand_in::packs_epi32
#define _mm512_mulhrs_epi16 stand_in::mulhrs_epi16
#define _mm512_unpacklo_epi16 stand_in::unpacklo_epi16
#define _mm512_unpackhi_epi16 stand_in::unpackhi_epi16
#define _mm512_dpbusd_epi32 stand_in::dpbusd_epi32
#define _mm256_dpbusd_avx_epi32 stand_in::dpbusd_epi32
#define _mm512_cvtepi8_epi16 stand_in::cvtepi8_epi16
#define _mm512_dpwssd_epi32 stand_in::dpwssd_epi32
#define _mm256_dpwssd_avx_epi32 stand_in::dpwssd_256
#define _mm512_cvtne2ps_pbh stand_in::cvtne2ps_pbh
#define _mm512_dpbf16_ps stand_in::dpbf16_ps
#define __m512bh stand_in::WideBf16
// NOLINTEND(bugprone-reserved-identifier)
