#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace abyssal::cuda {

// Which of the experts in RAM also have a slot on the device. It is bookkeeping alone.
//
// An expert is worth how often it was chosen in the last hundred steps or so. A miss costs the RAM
// one reading of it, and so does a swap. So unlike a cache, it swaps only for a clear gain.
class HotSet {
 public:
  struct Slot {
    int64_t offset;
    int holder;
  };
  struct Swap {
    int slot;
    int evicted;
  };

  // Experts are numbered through all layers. `sizes` has their bytes, or 0 for one that can't be
  // hot. `order` has them all, in the order in which they get slots until `room` is used up.
  HotSet(std::vector<int64_t> sizes, std::span<const int> order, int64_t room);

  std::span<const Slot> slots() const { return slots_; }
  int64_t bytes() const { return bytes_; }

  // A layer's turn in a step of so many rows, with how many of them chose each of its experts.
  void count(int first, std::span<const int> choices, int rows);
  // Gives up to so many slots to experts of their size that are worth more.
  std::vector<Swap> rebalance(int most);

 private:
  std::vector<int64_t> sizes_;
  std::vector<float> worths_;
  std::vector<bool> is_held_;
  std::vector<Slot> slots_;
  int64_t bytes_ = 0;
};

}  // namespace abyssal::cuda
