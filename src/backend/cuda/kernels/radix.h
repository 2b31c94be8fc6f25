// Selection without sorting: where, from the top, the items' weights reach a target.
#pragma once

#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {

// Integers that order as the floats do. The two zeros are equal, and NaN is infinity.
__device__ inline uint32_t rank_of(float value) {
  const uint32_t bits = bits_of(value != value ? INFINITY : value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ inline float value_of(uint32_t rank) {
  return float_of(rank >> 31 != 0 ? rank & 0x7FFFFFFFU : ~rank);
}

struct Item {
  uint32_t rank;
  uint32_t weight;
};

struct Cut {
  uint32_t rank = 0;
  uint32_t above = 0;  // The weight of all higher ranks, which is less than the target.
};

constexpr int kDigitBits = 11;
constexpr int kDigits = 1 << kDigitBits;
constexpr int kCutBytes = kDigits * 4 + sizeof(Cut);  // Of shared_array().

// Enough threads for a pass over that many items. They divide the digits.
inline int threads_to_cut(int count) { return count > 8192 ? 1024 : count > 512 ? 256 : 64; }

// For the whole block. The target is from 1 to the total weight, which must fit in 32 bits. Each of
// three passes settles more digits by a histogram of all the items, so nothing can overflow.
template <typename ItemAt>
__device__ Cut find_cut(int count, uint32_t target, const ItemAt& item_at) {
  auto* histogram = shared_array<uint32_t>();
  Cut& found = as<Cut>(histogram + kDigits);
  const int own_digits = kDigits / threads();
  const int own_top = kDigits - 1 - thread() * own_digits;
  Cut cut;
  uint32_t settled = 0;
  for (int pass = 0; pass < 3; ++pass) {
    const int shift = max(32 - (pass + 1) * kDigitBits, 0);
    for (int digit = thread(); digit < kDigits; digit += threads()) histogram[digit] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = thread(); i < count; i += threads()) {
      const Item item = item_at(i);
      if ((item.rank & settled) == cut.rank && item.weight > 0)
        atomicAdd(&histogram[(item.rank >> shift) % kDigits], item.weight);
    }
    __syncthreads();
    uint32_t own = 0;
    for (int i = 0; i < own_digits; ++i) own += histogram[own_top - i];
    uint32_t above = cut.above + block_scan(own).before;
    for (int digit = own_top; digit > own_top - own_digits && above < target; --digit) {
      if (above + histogram[digit] >= target)
        found = {cut.rank | static_cast<uint32_t>(digit) << shift, above};
      above += histogram[digit];
    }
    __syncthreads();
    cut = found;
    settled = UINT32_MAX << shift;
  }
  return cut;
}

}  // namespace abyssal::cuda
