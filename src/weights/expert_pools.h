#pragma once

#include <map>

#include "weights/weight_plan.h"

namespace abyssal {

// The RAM for a plan's streamed experts. Layers often differ in their formats, so each size of
// expert has a pool of slots of its own, and all pools hold the same share of their experts.
struct ExpertPools {
  struct Pool {
    int64_t slot_bytes = 0;
    int experts = 0;
    int slots = 0;
  };

  ExpertPools() = default;
  explicit ExpertPools(const WeightPlan& plan);

  // As many slots as `bytes` hold, but `least` in each pool even if they don't.
  void fill(int64_t bytes, int least);

  bool empty() const { return pools.empty(); }
  int64_t bytes() const;
  int64_t bytes_on_disk() const;

  std::vector<Pool> pools;
  std::map<int, int> pool_of_layer;
  int experts_in_layer = 0;  // The most. A drafter's layers may have fewer.
};

}  // namespace abyssal
