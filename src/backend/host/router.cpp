#include "backend/host/router.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace abyssal {
namespace {

constexpr float kExcluded = -std::numeric_limits<float>::infinity();

// Every key ends up above kExcluded. A NaN ranks first, so that it reaches the logits and is
// reported.
float rankable(float key) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  return key < kLargest ? std::max(key, -kLargest) : kLargest;
}

// The first of the largest keys, which is then out of the running.
int take_best(std::span<float> keys) {
  const auto best = std::max_element(keys.begin(), keys.end());
  *best = kExcluded;
  return static_cast<int>(best - keys.begin());
}

void score(RouterSpec::Scoring scoring, std::span<float> values) {
  if (scoring == RouterSpec::Scoring::kSigmoid) {
    for (float& value : values) value = 1 / (1 + std::exp(-value));
    return;
  }
  const float largest = *std::max_element(values.begin(), values.end());
  float sum = 0;
  for (float& value : values) sum += value = std::exp(value - largest);
  for (float& value : values) value /= sum;
}

void exclude_worst_groups(const RouterSpec& spec, std::span<float> keys, float* scratch) {
  const size_t size = keys.size() / spec.groups;
  const std::span group_scores(scratch, spec.groups);
  const std::span members(scratch + spec.groups, size);
  for (int group = 0; group < spec.groups; ++group) {
    const std::span group_keys = keys.subspan(group * size, size);
    std::copy(group_keys.begin(), group_keys.end(), members.begin());
    float sum = 0;
    for (int i = 0; i < spec.keys_per_group_score; ++i) sum += group_keys[take_best(members)];
    group_scores[group] = rankable(sum);
  }
  for (int i = 0; i < spec.groups_kept; ++i) take_best(group_scores);
  for (int group = 0; group < spec.groups; ++group) {
    if (group_scores[group] != kExcluded) std::fill_n(&keys[group * size], size, kExcluded);
  }
}

}  // namespace

void route_row(const RouterSpec& spec, std::span<float> scores, const float* bias, float* scratch,
               std::span<int32_t> experts, float* weights) {
  score(spec.scoring, scores);
  const std::span keys(scratch, scores.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    keys[i] = rankable(scores[i] + (bias != nullptr ? bias[i] : 0));
  }
  if (spec.groups_kept < spec.groups) exclude_worst_groups(spec, keys, scratch + keys.size());

  float sum = 0;
  for (int32_t& expert : experts) {
    expert = take_best(keys);
    sum += scores[expert];
  }
  const float divisor = spec.normalize ? sum + 1e-20F : 1;
  for (size_t i = 0; i < experts.size(); ++i) {
    const bool damaged = bias != nullptr && std::isnan(bias[experts[i]]);
    weights[i] = damaged ? NAN : scores[experts[i]] / divisor * spec.scale;
  }
}

}  // namespace abyssal
