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

// Written so that the exponential can't overflow.
float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

void score(RouterSpec::Scoring scoring, std::span<float> values) {
  if (scoring == RouterSpec::Scoring::kSqrtSoftplus) {
    for (float& value : values) value = std::sqrt(softplus(value));
    return;
  }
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

void weigh(const RouterSpec& spec, std::span<const float> scores, std::span<const int32_t> experts,
           float* weights) {
  float sum = 0;
  for (const int32_t expert : experts) sum += scores[expert];
  const float divisor = spec.normalize ? sum + 1e-20F : 1;  // Every score may have underflowed.
  for (const int32_t expert : experts) *weights++ = scores[expert] / divisor * spec.scale;
}

}  // namespace

void weigh_experts(const RouterSpec& spec, std::span<float> scores,
                   std::span<const int32_t> experts, float* weights) {
  score(spec.scoring, scores);
  weigh(spec, scores, experts, weights);
}

void route_row(const RouterSpec& spec, std::span<float> scores, const float* bias, float* scratch,
               std::span<int32_t> experts, float* weights) {
  score(spec.scoring, scores);
  const std::span keys(scratch, scores.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    keys[i] = rankable(scores[i] + (bias != nullptr ? bias[i] : 0));
  }
  if (spec.groups_kept < spec.groups) exclude_worst_groups(spec, keys, scratch + keys.size());

  for (int32_t& expert : experts) expert = take_best(keys);
  weigh(spec, scores, experts, weights);
  for (size_t i = 0; bias != nullptr && i < experts.size(); ++i) {
    if (std::isnan(bias[experts[i]])) weights[i] = NAN;
  }
}

}  // namespace abyssal
