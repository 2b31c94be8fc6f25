#include "engine/logit_passes.h"

#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/numbers.h"
#include "core/vectorize.h"

namespace abyssal {
namespace {

// Tokens this far below the best, in nats, are left out: a million of them together would be drawn
// once in ten million times.
constexpr float kNegligible = 30;

std::span<const float> block_at(std::span<const float> values, size_t first) {
  return values.subspan(first, std::min<size_t>(kLogitBlock, values.size() - first));
}

// Integers that order as the floats do, and back again. Unlike floats, their maximum vectorises.
ABYSSAL_INLINE int32_t flip_negative(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

// Within 2 ulp, from -kNegligible to 0.
ABYSSAL_INLINE float exp_of(float x) {
  const int32_t doublings = round_to_int(x * 1.44269504F);
  const auto n = static_cast<float>(doublings);
  const float r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  return (1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * tail)))) * float_of((doublings + 127) << 23);
}

ABYSSAL_VECTORIZED
float peak_of(std::span<const float> logits) {
  int32_t largest = INT32_MIN;
  for (const float logit : logits)
    largest = std::max(largest, flip_negative(std::bit_cast<int32_t>(logit)));
  return std::bit_cast<float>(flip_negative(largest));
}

ABYSSAL_VECTORIZED
void write_weights(std::span<const float> logits, float best, float temperature, float* out) {
  for (size_t i = 0; i < logits.size(); ++i) {
    const float x = (logits[i] - best) / temperature;
    const float weight = exp_of(x < -kNegligible ? -kNegligible : x);
    out[i] = x < -kNegligible ? 0 : weight;
  }
}

}  // namespace

ABYSSAL_VECTORIZED
void rule_out(std::span<float> logits, std::span<const uint32_t> allowed) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const uint32_t bits = allowed[first / 32];
    const auto count = static_cast<uint32_t>(std::min<size_t>(32, logits.size() - first));
    float* run = &logits[first];
    for (uint32_t i = 0; i < count; ++i)
      run[i] = (bits >> i & 1) != 0 ? run[i] : std::numeric_limits<float>::lowest();
  }
}

std::vector<float> block_peaks(std::span<const float> logits) {
  std::vector<float> peaks;
  for (size_t first = 0; first < logits.size(); first += kLogitBlock)
    peaks.push_back(peak_of(block_at(logits, first)));
  return peaks;
}

std::vector<float> softmax_weights(std::span<const float> logits, float best, float temperature) {
  std::vector<float> weights(logits.size());
  write_weights(logits, best, temperature, weights.data());
  return weights;
}

ABYSSAL_VECTORIZED
double total_from(std::span<const float> weights, float least) {
  constexpr size_t kSums = 16;
  std::array<double, kSums> sums{};
  const auto kept = [&](size_t i) { return weights[i] >= least ? weights[i] : 0; };
  size_t first = 0;
  for (; first + kSums <= weights.size(); first += kSums) {
#pragma GCC unroll 1
    for (size_t i = 0; i < kSums; ++i) sums[i] += kept(first + i);
  }
  for (; first < weights.size(); ++first) sums[0] += kept(first);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

Token find_by_weight(std::span<const float> weights, float least, double share) {
  std::vector<double> before = {0};
  for (size_t first = 0; first < weights.size(); first += kLogitBlock)
    before.push_back(before.back() + total_from(block_at(weights, first), least));
  const double point = std::min(share * before.back(), std::nextafter(before.back(), 0));
  const size_t block = std::ranges::upper_bound(before, point) - before.begin() - 1;

  double left = point - before[block];
  Token found = 0;
  auto token = static_cast<Token>(block * kLogitBlock);
  for (const float weight : block_at(weights, token)) {
    if (weight >= least && weight > 0 && left >= 0) {
      found = token;
      left -= weight;
    }
    ++token;
  }
  return found;
}

}  // namespace abyssal
