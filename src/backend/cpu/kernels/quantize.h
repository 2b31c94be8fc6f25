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

// Each step waits long for the one before, so each is taken for several blocks in a row.
constexpr int kBlocksAtOnce = 16;

template <typename Isa>
void quantize_blocks(const float* __restrict x, int64_t count, QuantizedBlock* __restrict out) {
  float scales[kBlocksAtOnce] = {};
  float inverses[kBlocksAtOnce];
  for (int64_t b = 0; b < count; ++b)
    scales[b] = largest_magnitude(x + b * kBlockColumns, kBlockColumns);
  for (int b = 0; b < kBlocksAtOnce; ++b) inverses[b] = inverse_of(scales[b] /= 127);
  for (int64_t b = 0; b < count; ++b) {
    for (int i = 0; i < kBlockColumns; ++i) {
      const float rounded = x[b * kBlockColumns + i] * inverses[b] + kRounder;
      out[b].codes[i] = static_cast<int8_t>(__builtin_bit_cast(int32_t, rounded));
    }
  }
  for (int64_t b = 0; b < count; ++b) {
    const PairSums half = pair_sums(out[b].codes);
    const PairSums rest = pair_sums(out[b].codes + 16);
    const PairSums all = {half.first + rest.first, half.second + rest.second};
    out[b].scale = scales[b];
    out[b].half_start = start_for<Isa>(half);
    out[b].start = start_for<Isa>(all);
    out[b].sum = static_cast<float>(all.first + all.second) * scales[b];
  }
}

template <typename Isa>
void quantize(const float* x, int count, QuantizedBlock* out) {
  const int64_t whole = count / kBlockColumns;
  for (int64_t b = 0; b < whole; b += kBlocksAtOnce)
    quantize_blocks<Isa>(x + b * kBlockColumns, lesser<int64_t>(kBlocksAtOnce, whole - b), out + b);
  if (const int rest = count % kBlockColumns; rest > 0) {
    float padded[kBlockColumns] = {};
    __builtin_memcpy(padded, x + whole * kBlockColumns, rest * sizeof(float));
    quantize_blocks<Isa>(padded, 1, out + whole);
  }
}

}  // namespace abyssal::cpu
