#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace abyssal {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// YaRN blends by the pair's index.
double yarn_slowing(const RopeConfig& config, int pair) {
  const auto pair_that_turns = [&](double turns) {
    return config.width * std::log(config.original_positions / (turns * kTurn)) /
           (2 * std::log(config.theta));
  };
  double low = pair_that_turns(config.fast_turns);
  double high = pair_that_turns(config.slow_turns);
  low = std::max(config.whole_pair_bounds ? std::floor(low) : low, 0.0);
  high = std::min(config.whole_pair_bounds ? std::ceil(high) : high, config.width - 1.0);
  if (low == high) high += 0.001;
  return (pair - low) / (high - low);
}

// Llama 3 blends by the number of turns.
double llama3_slowing(const RopeConfig& config, float frequency) {
  const double turns = config.original_positions * double{frequency} / kTurn;
  return (config.fast_turns - turns) / (config.fast_turns - config.slow_turns);
}

// From 0, where a pair keeps its frequency, to 1, where it is slowed by the whole factor.
float slowing(const RopeConfig& config, int pair, float frequency) {
  using enum RopeConfig::Scaling;
  double share = config.scaling == kLinear ? 1 : 0;
  if (config.scaling == kYarn) share = yarn_slowing(config, pair);
  if (config.scaling == kLlama3) share = llama3_slowing(config, frequency);
  return static_cast<float>(std::clamp(share, 0.0, 1.0));
}

}  // namespace

Rope::Rope(const RopeConfig& config) : amplitude_(static_cast<float>(config.amplitude)) {
  for (int pair = 0; pair < config.width / 2; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(config.width);
    const float period = std::pow(static_cast<float>(config.theta), exponent);
    const float share = slowing(config, pair, 1 / period);
    frequencies_.push_back(1 / (static_cast<float>(config.factor) * period) * share +
                           1 / period * (1 - share));
    if (!config.divisors.empty()) frequencies_.back() /= static_cast<float>(config.divisors[pair]);
  }
}

void Rope::angles(int position, float* out) const {
  for (size_t pair = 0; pair < frequencies_.size(); ++pair) {
    const float angle = static_cast<float>(position) * frequencies_[pair];
    out[pair] = std::cos(angle) * amplitude_;
    out[frequencies_.size() + pair] = std::sin(angle) * amplitude_;
  }
}

}  // namespace abyssal
