// From 8-bit codes to the tensor cores' BF16.
#pragma once

#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {

// The FP8 codes in bytes 1 and 3, exactly. With its bits moved into place a code is its value over
// 2^120, subnormals too. The NaN code reads as 480, and is refused in weights.
__device__ inline uint32_t widen_odd_bytes(uint32_t codes) {
  constexpr uint32_t kTwoTo120 = 0x7B807B80U;
  return ptx::multiply_pairs((codes & 0x7F007F00U) >> 4 | (codes & 0x80008000U), kTwoTo120);
}

// Eight FP8 or int8 codes of a key, times `scale` if kScaled. A NaN among them comes out first,
// which is cheaper than in its place and spoils the key's scores just the same.
template <bool kScaled>
__device__ uint4 widen(uint2 codes, bool fp8, float scale = 1) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t word = i < 2 ? codes.x : codes.y;
    if (fp8) {
      const uint32_t pair = widen_odd_bytes(__byte_perm(word, 0, i % 2 == 0 ? 0x1404 : 0x3424));
      pairs[i] = kScaled
                     ? ptx::pack(float_of(pair << 16) * scale, float_of(pair & 0xFFFF0000U) * scale)
                     : pair;
    } else {
      const uint32_t two = word >> (i % 2 * 16);
      pairs[i] = ptx::pack(static_cast<float>(static_cast<int8_t>(two)) * scale,
                           static_cast<float>(static_cast<int8_t>(two >> 8)) * scale);
    }
  }
  const auto carried = [](uint32_t word) { return (word & 0x7F7F7F7FU) + 0x01010101U; };
  if (fp8 && ((carried(codes.x) | carried(codes.y)) & 0x80808080U) != 0) pairs[0] = 0x7FC07FC0U;
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

}  // namespace abyssal::cuda
