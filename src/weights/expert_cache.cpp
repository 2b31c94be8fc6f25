#include "weights/expert_cache.h"

#include <algorithm>
#include <utility>

namespace abyssal {
namespace {

constexpr float kRecentDecay = 0.7071F;   // A half-life of 2 steps,
constexpr float kLastingDecay = 0.9892F;  // and one of 64.
constexpr float kLastingWeight = 0.1F;
constexpr float kMostTokensInStep = 8;

}  // namespace

ExpertCache::ExpertCache(int experts_in_layer, std::vector<int> pool_of_layer,
                         std::span<const int> pool_slots)
    : experts_(experts_in_layer),
      pool_of_layer_(std::move(pool_of_layer)),
      pool_starts_{0},
      counts_(pool_of_layer_.size() * experts_),
      slots_(counts_.size(), kNone) {
  for (const int slots : pool_slots) pool_starts_.push_back(pool_starts_.back() + slots);
  ids_.assign(pool_starts_.back(), kNone);
  worths_.assign(pool_starts_.back(), kEmpty);
}

float ExpertCache::worth_of(int id) const {
  return counts_[id].recent + kLastingWeight * counts_[id].lasting;
}

void ExpertCache::count(int layer, std::span<const int> choices, int rows) {
  const float weight = std::min(1.0F, kMostTokensInStep / static_cast<float>(rows));
  // Counts stop short of the subnormal numbers, which are slow.
  const auto decayed = [](float count, float decay) { return count > 1e-20F ? count * decay : 0; };
  for (int expert = 0, id = layer * experts_; expert < std::ssize(choices); ++expert, ++id) {
    const float added = weight * static_cast<float>(choices[expert]);
    counts_[id] = {decayed(counts_[id].recent, kRecentDecay) + added,
                   decayed(counts_[id].lasting, kLastingDecay) + added};
    if (slots_[id] == kNone || worths_[slots_[id]] == kPinned) continue;
    worths_[slots_[id]] = worth_of(id);
    if (added > 0) favour(slots_[id]);
  }
}

// They run in order, so the last is the one to lose.
void ExpertCache::favour(int slot) {
  worths_[slot] = std::max(worths_[slot], kWanted - static_cast<float>(ids_[slot] % experts_));
}

// A search of every slot takes microseconds, and the read that follows takes milliseconds.
int ExpertCache::claim(int layer, int expert) {
  const int pool = pool_of_layer_[layer];
  const auto least = std::min_element(worths_.begin() + pool_starts_[pool],
                                      worths_.begin() + pool_starts_[pool + 1]);
  if (*least == kPinned) return kNone;
  const auto slot = static_cast<int>(least - worths_.begin());
  vacate(slot);
  ids_[slot] = layer * experts_ + expert;
  slots_[ids_[slot]] = slot;
  pin(slot);
  return slot;
}

void ExpertCache::release(int slot) { worths_[slot] = worth_of(ids_[slot]); }

void ExpertCache::vacate(int slot) {
  if (const int id = std::exchange(ids_[slot], kNone); id != kNone) slots_[id] = kNone;
  worths_[slot] = kEmpty;
}

}  // namespace abyssal
