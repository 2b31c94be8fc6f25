// Radix selection. It finds the least score that is taken, a digit at a time, by counting alone.
// Where few are taken, a sample first rules most scores out, if it can.
#include "backend/cpu/top_k.h"

#include <algorithm>
#include <array>
#include <functional>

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

void select_by_radix(std::span<const float> scores, std::span<int32_t> out) {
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

constexpr size_t kMostContenders = 8192;
constexpr size_t kSampleRank = 64;

// A score that about 1.5 times `count` reach, give or take an eighth.
uint32_t guess_bar(std::span<const float> scores, size_t count) {
  const size_t step = std::max(3 * count / 2 / kSampleRank, scores.size() / kMostContenders) | 1;
  std::array<uint32_t, kMostContenders> sample;
  size_t size = 0;
  for (size_t i = 0; i < scores.size() && size < sample.size(); i += step)
    sample[size++] = rank_of(scores[i]);
  std::nth_element(sample.begin(), sample.begin() + kSampleRank, sample.begin() + size,
                   std::greater());
  return sample[kSampleRank];
}

// Fails if too few or too many reach the bar, as when scores crowd together.
bool select_among_contenders(std::span<const float> scores, std::span<int32_t> out) {
  constexpr size_t kRun = 256;
  const uint32_t bar = guess_bar(scores, out.size());
  std::array<int32_t, kMostContenders + kRun> positions;
  size_t count = 0;
  for (size_t first = 0; first < scores.size(); first += kRun) {
    const size_t size = std::min(kRun, scores.size() - first);
    std::array<uint8_t, kRun> passes{};  // Apart, so that this loop is vectorised.
    for (size_t i = 0; i < size; ++i) passes[i] = rank_of(scores[first + i]) >= bar ? 1 : 0;
    for (size_t i = 0; i < size; ++i) {
      positions[count] = static_cast<int32_t>(first + i);
      count += passes[i];
    }
    if (count > kMostContenders) return false;
  }
  if (count < out.size()) return false;
  std::array<float, kMostContenders> contenders;
  for (size_t i = 0; i < count; ++i) contenders[i] = scores[positions[i]];
  select_by_radix(std::span(contenders).first(count), out);
  for (int32_t& chosen : out) chosen = positions[chosen];
  return true;
}

}  // namespace

void top_k(std::span<const float> scores, std::span<int32_t> out) {
  const bool takes_few = out.size() >= 2 * kSampleRank && 2 * out.size() <= kMostContenders &&
                         4 * out.size() <= scores.size();
  if (!takes_few || !select_among_contenders(scores, out)) select_by_radix(scores, out);
}

void sort_best_first(std::span<const float> scores, std::span<int32_t> positions) {
  std::ranges::sort(positions, {}, [&](int32_t position) {
    return uint64_t{~rank_of(scores[position])} << 32 | static_cast<uint32_t>(position);
  });
}

}  // namespace abyssal::cpu
