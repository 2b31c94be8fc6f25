#pragma once

#include <array>
#include <vector>

#include "backend/cuda/runtime.h"

namespace abyssal::cuda {

// The plans that a pass has made so far, since most of its layers would make the same ones.
struct PlanCache {
  using Key = std::array<int64_t, 6>;  // All that a plan is made from.

  static constexpr int kMostPlans = 8;
  static int64_t bytes_for(int rows) { return kMostPlans * (rows + int64_t{1}) * 8; }

  Memory memory;
  int most_rows = 0;
  std::vector<Key> keys;  // To be cleared when the batch changes, and before a capture.
};

}  // namespace abyssal::cuda
