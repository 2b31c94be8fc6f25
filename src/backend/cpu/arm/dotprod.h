// The dot product extension: Neoverse N1 (Graviton 2, Altra) and later.
#pragma once

#include "backend/cpu/arm/neon.h"

namespace abyssal::cpu {

template <typename Unit>
struct Dotprod : Neon<Unit> {
  using I = int32x4_t;

  static constexpr bool kHasDot = true;

  ABYSSAL_INLINE static I dot(I sums, I a, I b) {
    return vdotq_s32(sums, int8x16_t(a), int8x16_t(b));
  }

  // Each of four vectors of `rows` with its own lane of `input`.
  ABYSSAL_INLINE static I dot_by_lanes(I sums, const int8x16_t* rows, int8x16_t input) {
    sums = vdotq_laneq_s32(sums, rows[0], input, 0);
    sums = vdotq_laneq_s32(sums, rows[1], input, 1);
    sums = vdotq_laneq_s32(sums, rows[2], input, 2);
    return vdotq_laneq_s32(sums, rows[3], input, 3);
  }
};

}  // namespace abyssal::cpu
