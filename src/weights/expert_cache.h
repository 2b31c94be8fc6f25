#pragma once

#include <span>
#include <vector>

namespace abyssal {

// Which routed experts are in RAM, and which give way. It is bookkeeping alone.
//
// An expert is worth how often it was chosen in the last few steps, plus a tenth of how often in
// the last hundred or so. The first follows a text's locality, and the second its subject. Counts
// outlive eviction. No step counts for more than a few tokens, so a long prompt displaces little.
class ExpertCache {
 public:
  static constexpr int kNone = -1;

  // Layers whose experts have one size share a pool. Slots are numbered through the pools in order.
  ExpertCache(int experts_in_layer, std::vector<int> pool_of_layer,
              std::span<const int> pool_slots);

  int slot_of(int layer, int expert) const { return slots_[layer * experts_ + expert]; }

  // A layer's turn in a step of so many rows, with how many of them chose each expert. Those
  // experts give way last, until they are released.
  void count(int layer, std::span<const int> choices, int rows);
  // The same favour, until its layer's turn.
  void favour(int slot);

  // Gives an absent expert a pinned slot, or kNone if all are pinned.
  int claim(int layer, int expert);
  void pin(int slot) { worths_[slot] = kPinned; }
  void release(int slot);
  void vacate(int slot);

 private:
  static constexpr float kEmpty = -1;
  static constexpr float kWanted = 1e6;
  static constexpr float kPinned = 1e9;

  struct Counts {
    float recent = 0;
    float lasting = 0;
  };

  float worth_of(int id) const;

  int experts_;
  std::vector<int> pool_of_layer_;
  std::vector<int> pool_starts_;
  std::vector<Counts> counts_;  // These two are by id: layer * experts + expert.
  std::vector<int> slots_;
  std::vector<int> ids_;  // These two are by slot.
  std::vector<float> worths_;
};

}  // namespace abyssal
