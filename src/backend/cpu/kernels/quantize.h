// Rounds the inputs of an integer product to int8.
#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/cpu/kernels/vector.h"

namespace abyssal::cpu {

// Of 16 codes, the sums that a lane keeps apart if they are narrow: the first two of every four,
// and the last two.
struct PairSums {
  int first;
  int second;
};

ABYSSAL_INLINE PairSums pair_sums(const int8_t* codes) {
  constexpr uint64_t kAlternate = 0x00FF00FF00FF00FF;
  uint64_t sums = 0;  // Four, of 16 bits.
  for (int at = 0; at < 16; at += 8) {
    const uint64_t raised = read<uint64_t>(codes + at) ^ 0x8080808080808080;
    sums += (raised & kAlternate) + (raised >> 8 & kAlternate);
  }
  sums += sums >> 32;
  return {static_cast<uint16_t>(sums) - 8 * 128, static_cast<uint16_t>(sums >> 16) - 8 * 128};
}

// For codes that are 8 too high. Narrow sums may wrap around on their way from here.
template <typename Isa>
int32_t start_for(PairSums sums) {
  if (!Isa::kNarrowSums) return -8 * (sums.first + sums.second);
  return static_cast<int32_t>(static_cast<uint16_t>(-8 * sums.first) |
                              static_cast<uint32_t>(-8 * sums.second) << 16);
}

template <typename Isa>
void quantize_block(const float* __restrict x, QuantizedBlock& __restrict out) {
  out.scale = largest_magnitude(x, kBlockColumns) / 127;
  const float inverse = inverse_of(out.scale);
  for (int i = 0; i < kBlockColumns; ++i)
    out.codes[i] = static_cast<int8_t>(__builtin_bit_cast(int32_t, x[i] * inverse + kRounder));
  const PairSums half = pair_sums(out.codes);
  const PairSums rest = pair_sums(out.codes + 16);
  const PairSums all = {half.first + rest.first, half.second + rest.second};
  out.half_start = start_for<Isa>(half);
  out.start = start_for<Isa>(all);
  out.sum = static_cast<float>(all.first + all.second) * out.scale;
}

template <typename Isa>
void quantize(const float* x, int count, QuantizedBlock* out) {
  for (; count >= kBlockColumns; count -= kBlockColumns, x += kBlockColumns) {
    quantize_block<Isa>(x, *out++);
  }
  if (count > 0) {
    float padded[kBlockColumns] = {};
    __builtin_memcpy(padded, x, count * sizeof(float));
    quantize_block<Isa>(padded, *out);
  }
}

}  // namespace abyssal::cpu
