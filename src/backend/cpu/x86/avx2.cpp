// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/tables.h"

namespace abyssal::cpu {
namespace {

struct Avx2 {
  using F = float __attribute__((vector_size(32)));
  using I = int32_t __attribute__((vector_size(32)));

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

  ABYSSAL_INLINE static I widen_u16(const std::byte* codes) {
    return I(_mm256_cvtepu16_epi32(read<__m128i>(codes)));
  }

  ABYSSAL_INLINE static I widen_i8(const std::byte* codes) {
    return I(_mm256_cvtepi8_epi32(_mm_loadu_si64(codes)));
  }

  ABYSSAL_INLINE static I dot(I sums, I weights, I inputs) {
    return I(
        _mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
  }

  ABYSSAL_INLINE static I widen_sums(I sums, int16_t factor) {
    return I(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(factor)));
  }
};

}  // namespace

const KernelTable kAvx2Table = {"avx2", &kIntegerKernels<Avx2>, &kFloatKernels<Avx2>};

}  // namespace abyssal::cpu
