#include "model/attention/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "checkpoint/json.h"
#include "core/error.h"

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

void read_yarn(const Fields& fields, RopeConfig& rope) {
  const auto nonzero = [&](const std::string& key, double fallback) {
    const double value = fields.number(key, 0, 1e6, 0);
    return value > 0 ? value : fallback;
  };
  const auto gain = [&](double mscale) {
    return 1 + 0.1 * mscale * std::log(std::max(rope.factor, 1.0));
  };
  rope.fast_turns = nonzero("beta_fast", 32);
  rope.slow_turns = nonzero("beta_slow", 1);
  rope.whole_pair_bounds = fields.flag("truncate", true);
  const double mscale = nonzero("mscale", 0);
  const double all_dims = nonzero("mscale_all_dim", 0);
  rope.amplitude =
      fields.number("attention_factor", 1e-6, 1e6,
                    mscale > 0 && all_dims > 0 ? gain(mscale) / gain(all_dims) : gain(1));
  rope.score_factor = gain(all_dims) * gain(all_dims);
}

// Either rope_theta beside rope_scaling, or both inside rope_parameters.
void read_scaling(const Fields& top, int max_positions, RopeConfig& rope) {
  rope.theta = top.number("rope_theta", 1.001, 1e15, 10000);
  top.integer("partial_rotary_factor", 1, 1, 1);
  const std::string key = top.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  if (!top.has(key)) return;
  const Fields fields = top.object(key);
  fields.integer("partial_rotary_factor", 1, 1, 1);
  rope.theta = fields.number("rope_theta", 1.001, 1e15, rope.theta);
  read_rope_scaling(fields, max_positions, rope);
}

}  // namespace

void read_rope_scaling(const Fields& fields, int max_positions, RopeConfig& rope) {
  rope.scaling = static_cast<RopeConfig::Scaling>(fields.choice(
      fields.has("rope_type") ? "rope_type" : "type", {"default", "linear", "yarn", "llama3"}, 0));
  if (rope.scaling == RopeConfig::Scaling::kNone) return;

  rope.factor = fields.number("factor", 1e-3, 1e6);
  rope.original_positions =
      fields.integer("original_max_position_embeddings", 1, kMaxContext, max_positions);
  if (rope.scaling == RopeConfig::Scaling::kYarn) read_yarn(fields, rope);
  if (rope.scaling == RopeConfig::Scaling::kLlama3) {
    rope.slow_turns = fields.number("low_freq_factor", 1e-3, 1e6);
    rope.fast_turns = fields.number("high_freq_factor", rope.slow_turns * 1.001, 1e7);
  }
}

int read_rotary_width(const Fields& fields, const std::string& key, std::optional<int> fallback) {
  const int width = fields.integer(key, 2, kMaxHeadWidth, fallback);
  if (width % 2 != 0 || width == 0 || width > kMaxHeadWidth) {
    fields.reject(key, concat("rotary pairs need an even head width from 2 to ", kMaxHeadWidth));
  }
  return width;
}

RopeConfig read_rope(const Fields& fields, const ModelConfig& model, int width, RopeLayout layout) {
  RopeConfig rope;
  rope.width = width;
  rope.layout = layout;
  read_scaling(fields, model.max_positions, rope);
  if (!fields.has("gguf")) return rope;

  // What a GGUF file can say and a published config can't.
  const Fields gguf = fields.object("gguf");
  if (gguf.flag("interleaved_rope")) rope.layout = RopeLayout::kInterleaved;
  rope.divisors = gguf.numbers("rope_freqs", 1e-6, 1e9);
  if (gguf.has("rope_freqs") && std::ssize(rope.divisors) != width / 2)
    gguf.reject("rope_freqs", "must have a number for each rotary pair");
  return rope;
}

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

void RopeTable::prepare(Device& device, const PaddedBatch& padded) {
  const int64_t width = angles_.width;
  staged_.resize(padded.rows() * width);
  for (const Segment& segment : padded.batch.segments) {
    for (int i = 0; i < segment.rows; ++i)
      rope_.angles(sign_ * (segment.cached + i) + shift_,
                   &staged_[(segment.first_row + i) * width]);
  }
  upload(device, staged_, angles_);
}

}  // namespace abyssal
