// Radix selection. It finds the least score that is taken, a digit at a time, by counting alone:
// there is no list of candidates to overflow when scores crowd together.
#include "backend/cpu/top_k.h"

#include <algorithm>
#include <array>

#include "core/numbers.h"

namespace abyssal::cpu {
namespace {

constexpr int kDigitBits = 11;
constexpr uint32_t kDigits = 1U << kDigitBits;

// Orders as the floats do. Adding zero makes -0 equal to +0.
uint32_t rank_of(float score) {
  const uint32_t bits = bits_of(score + 0.0F);
  return bits ^ (bits >> 31 == 1 ? 0xFFFFFFFFU : 0x80000000U);
}

}  // namespace

void top_k(std::span<const float> scores, std::span<int32_t> out) {
  uint64_t least = 0;        // The digits found so far.
  size_t ties = out.size();  // How many to take of those that start with them.
  for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    std::array<uint32_t, kDigits> counts{};
    for (const float score : scores) {
      const uint32_t leading = rank_of(score) >> shift;
      if (leading >> kDigitBits == least) ++counts[leading % kDigits];
    }
    uint32_t digit = kDigits - 1;
    for (; counts[digit] < ties; --digit) ties -= counts[digit];
    least = least << kDigitBits | digit;
  }

  int32_t* next = out.data();
  for (int i = 0; i < std::ssize(scores); ++i) {
    const uint32_t rank = rank_of(scores[i]);
    if (rank < least || (rank == least && ties == 0)) continue;
    ties -= rank == least ? 1 : 0;
    *next++ = i;
  }
}

void sort_best_first(std::span<const float> scores, std::span<int32_t> positions) {
  std::ranges::sort(positions, {}, [&](int32_t position) {
    return uint64_t{~rank_of(scores[position])} << 32 | static_cast<uint32_t>(position);
  });
}

}  // namespace abyssal::cpu
