#include "checkpoint/weight_store.h"

#include "checkpoint/pack.h"
#include "core/thread_pool.h"

namespace abyssal {

WeightStore::WeightStore(const WeightPlan& plan, WeightSource& source, int threads,
                         const Progress& progress)
    : memory_(plan.bytes, Mapping::Pages::kHuge) {
  ThreadPool pool(threads);
  for (const PlannedWeight& weight : plan.weights) {
    pack_weight(weight, source, pool, memory_.data() + weight.offset);
    if (progress) progress(weight.offset + weight.bytes(), plan.bytes);
  }
  index(plan);
}

WeightStore::WeightStore(const WeightPlan& plan, const File& file, int threads,
                         const Progress& progress)
    : memory_(file) {
  constexpr int64_t kTaskBytes = int64_t{32} << 20;
  ThreadPool pool(threads);
  const int64_t size = file.size();
  for (int64_t done = 0; done < size;) {
    const int64_t end = std::min(done + 2L * threads * kTaskBytes, size);
    pool.run(static_cast<int>(ceil_div(end - done, kTaskBytes)), [&](int task, int) {
      const int64_t first = done + task * kTaskBytes;
      memory_.populate(first, std::min(kTaskBytes, end - first));
    });
    done = end;
    if (progress) progress(done, size);
  }
  index(plan);
}

void WeightStore::index(const WeightPlan& plan) {
  for (const PlannedWeight& weight : plan.weights) {
    weights_[weight.spec.name] = {weight.layout, memory_.data() + weight.offset};
  }
}

std::span<const float> WeightStore::vector(const std::string& name) const {
  const PackedMatrix& weight = weights_.at(name);
  return {reinterpret_cast<const float*>(weight.data), static_cast<size_t>(weight.layout.rows)};
}

}  // namespace abyssal
