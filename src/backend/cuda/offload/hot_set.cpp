#include "backend/cuda/offload/hot_set.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

namespace abyssal::cuda {
namespace {

// These two gave the most hits less swaps on a published trace. See docs/gpu.md.
constexpr float kDecay = 0.9892F;  // A half-life of 64 steps.
constexpr float kLeastGain = 2;
constexpr float kMostTokensCounted = 8;  // Of a step, so that a long prompt displaces little.

}  // namespace

HotSet::HotSet(std::vector<int64_t> sizes, std::span<const int> order, int64_t room)
    : sizes_(std::move(sizes)), worths_(sizes_.size()), is_held_(sizes_.size()) {
  for (const int expert : order) {
    if (sizes_[expert] == 0 || bytes_ + sizes_[expert] > room) continue;
    slots_.push_back({std::exchange(bytes_, bytes_ + sizes_[expert]), expert});
    is_held_[expert] = true;
  }
}

void HotSet::count(int first, std::span<const int> choices, int rows) {
  const float weight = std::min(1.0F, kMostTokensCounted / static_cast<float>(rows));
  for (float* worth = &worths_[first]; const int chosen : choices) {
    // It stops short of the subnormal numbers, which are slow.
    *worth = (*worth > 1e-20F ? *worth * kDecay : 0) + weight * static_cast<float>(chosen);
    ++worth;
  }
}

std::vector<HotSet::Swap> HotSet::rebalance(int most) {
  const auto worth_of = [&](int expert) { return worths_[expert]; };
  const auto holders_worth = [&](int slot) { return worths_[slots_[slot].holder]; };
  std::map<int64_t, std::vector<int>> victims;  // Slots by their size, the least worth last.
  for (int slot = 0; slot < std::ssize(slots_); ++slot)
    victims[sizes_[slots_[slot].holder]].push_back(slot);
  for (auto& [size, slots] : victims) {
    const auto kept = std::min<int64_t>(most, std::ssize(slots));
    std::ranges::partial_sort(slots, slots.begin() + kept, {}, holders_worth);
    slots.resize(kept);
    std::ranges::reverse(slots);
  }
  const auto gains = [&](int expert) {
    if (is_held_[expert] || worths_[expert] <= kLeastGain) return false;
    const std::vector<int>& slots = victims[sizes_[expert]];
    return !slots.empty() && worths_[expert] > holders_worth(slots.back()) + kLeastGain;
  };

  std::vector<int> rising;
  for (int expert = 0; expert < std::ssize(sizes_); ++expert) {
    if (gains(expert)) rising.push_back(expert);
  }
  std::ranges::stable_sort(rising, std::greater(), worth_of);
  std::vector<Swap> swaps;
  for (const int expert : rising) {
    if (std::ssize(swaps) == most || !gains(expert)) continue;
    std::vector<int>& slots = victims[sizes_[expert]];
    swaps.push_back({slots.back(), std::exchange(slots_[slots.back()].holder, expert)});
    slots.pop_back();
    is_held_[swaps.back().evicted] = false;
    is_held_[expert] = true;
  }
  return swaps;
}

}  // namespace abyssal::cuda
