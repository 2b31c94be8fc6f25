#include "backend/cpu/arm/dotprod.h"
#include "backend/cpu/arm/integer_kernels.h"
#include "backend/cpu/arm/tables.h"

namespace abyssal::cpu {
namespace {

// Neoverse V1 (Graviton 3), N2, V2 (Graviton 4, Grace), AmpereOne and later.
struct I8mm : Dotprod<struct ThisFile> {
  static constexpr bool kHasMatrices = true;

  // sums[2, 2] += a[2, 8] b[2, 8]^T.
  ABYSSAL_INLINE static I multiply_matrices(I sums, Bytes a, Bytes b) {
    return vmmlaq_s32(sums, a, b);
  }

  ABYSSAL_INLINE static I dot(I sums, I a, I b) {
    return multiply_matrices(sums, Bytes(a), Bytes(b));
  }
};

struct Bf16 : I8mm {
  ABYSSAL_INLINE static I round_to_bf16(F first, F second) {
    return I(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
  }

  ABYSSAL_INLINE static F dot_bf16(F sums, I a, I b) {
    return vbfdotq_f32(sums, bfloat16x8_t(a), bfloat16x8_t(b));
  }
};

}  // namespace

const IntegerKernels kI8mmIntegers = kArmIntegerKernels<I8mm>;
const KernelTable kI8mmTable = {"i8mm", &kI8mmIntegers, &kNeonFloats};
const KernelTable kI8mmBf16Table = {"i8mm-bf16", &kI8mmIntegers, &kNeonFloats, Trust::kEmulatedOnly,
                                    &kBf16Products<Bf16>};

}  // namespace abyssal::cpu
