#include <algorithm>

#include "backend/cuda/kernels/plan.h"

namespace abyssal::cuda {

void Plan::make(const Stream& stream, Scratch& scratch, PlanCache* cache) {
  cost_before = scratch.take<int64_t>(rows.count + 1);
  if (cache != nullptr) {
    const PlanCache::Key key{reinterpret_cast<intptr_t>(rows.data),
                             rows.count,
                             span_rows,
                             most_keys,
                             tile_keys,
                             lead_keys};
    const auto place = std::ranges::find(cache->keys, key) - cache->keys.begin();
    if (place < PlanCache::kMostPlans) {
      cost_before =
          reinterpret_cast<int64_t*>(cache->memory.get()) + place * (cache->most_rows + 1);
      if (place < std::ssize(cache->keys)) return;
      cache->keys.push_back(key);
    }
  }
  const Plan plan = *this;
  for_each_head(stream, 1, 1, threads_for(rows.count + 1, 1024), 0, [=] __device__(int, int) {
    int64_t done = 0;
    for (int first = 0; first <= plan.rows.count; first += threads()) {
      const int row = first + thread();
      const auto scan =
          block_scan<int64_t>(row < plan.rows.count ? plan.cost_of(plan.span_at(row)) : 0);
      if (row <= plan.rows.count) plan.cost_before[row] = done + scan.before;
      done += scan.total;
    }
  });
}

}  // namespace abyssal::cuda
