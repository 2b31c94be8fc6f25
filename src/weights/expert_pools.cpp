#include "weights/expert_pools.h"

#include <algorithm>

namespace abyssal {

ExpertPools::ExpertPools(const WeightPlan& plan) {
  std::map<int, std::map<int, int64_t>> sizes;  // By layer and expert.
  for (const PlannedWeight& weight : plan.weights) {
    if (weight.residence == Residence::kStreamed)
      sizes[weight.spec.layer][weight.spec.expert] += weight.bytes();
  }
  for (const auto& [layer, experts] : sizes) {
    int64_t largest = 0;
    for (const auto& [expert, bytes] : experts) largest = std::max(largest, bytes);
    auto pool = std::ranges::find(pools, largest, &Pool::slot_bytes);
    if (pool == pools.end()) pool = pools.insert(pool, {largest});
    const auto count = static_cast<int>(experts.size());
    experts_in_layer = std::max(experts_in_layer, count);
    pool->experts += count;
    pool_of_layer[layer] = static_cast<int>(pool - pools.begin());
  }
}

void ExpertPools::fill(int64_t bytes, int least) {
  for (Pool& pool : pools) pool.slots = std::min(least, pool.experts);
  const auto share = [](const Pool& pool) {
    return static_cast<double>(pool.slots) / pool.experts;
  };
  for (bytes -= this->bytes(); !pools.empty();) {
    Pool& poorest = *std::ranges::min_element(pools, {}, share);
    if (poorest.slots == poorest.experts || poorest.slot_bytes > bytes) return;
    poorest.slots += 1;
    bytes -= poorest.slot_bytes;
  }
}

int64_t ExpertPools::bytes() const {
  int64_t total = 0;
  for (const Pool& pool : pools) total += pool.slot_bytes * pool.slots;
  return total;
}

int64_t ExpertPools::bytes_on_disk() const {
  int64_t total = 0;
  for (const Pool& pool : pools) total += pool.slot_bytes * pool.experts;
  return total;
}

}  // namespace abyssal
