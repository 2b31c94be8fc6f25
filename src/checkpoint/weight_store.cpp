#include "checkpoint/weight_store.h"

#include <utility>

#include "checkpoint/cutter.h"
#include "checkpoint/pack.h"

namespace abyssal {

struct WeightStore::Loading {
  Loading(Pack pack, int threads, Progress progress)
      : pack(std::move(pack)), pool(threads), progress(std::move(progress)) {}

  void advance(int64_t bytes) {
    done += bytes;
    if (progress) progress(done, total);
  }

  int64_t offset_of(const PlannedWeight& weight) const {
    return file != nullptr ? weight.cutout.whole_offset : weight.offset;
  }

  Pack pack;
  const File* file = nullptr;  // If it is mapped.
  ThreadPool pool;
  Progress progress;
  int64_t total = 0;
  int64_t done = 0;
  std::unordered_map<std::string, const PlannedWeight*> passing;
  Mapping latest;
};

WeightStore::WeightStore(const WeightPlan& plan, WeightSource& source, int threads,
                         const Progress& progress, const Stays& stays)
    : WeightStore(
          plan,
          [&source](const PlannedWeight& weight, ThreadPool& pool, std::byte* out) {
            pack_weight(weight, source, pool, out);
          },
          threads, progress, stays) {}

WeightStore::WeightStore(const WeightPlan& plan, Pack pack, int threads, const Progress& progress,
                         const Stays& stays)
    : memory_(plan.bytes, Mapping::Pages::kHuge),
      loading_(std::make_unique<Loading>(std::move(pack), threads, progress)) {
  for (const PlannedWeight* weight : index(plan, stays)) {
    loading_->pack(*weight, loading_->pool, memory_.data() + weight->offset);
    loading_->advance(weight->bytes());
  }
  if (loading_->passing.empty()) finish_loading();
}

WeightStore::WeightStore(const WeightPlan& plan, const File& file, int threads,
                         const Progress& progress, const Stays& stays)
    : memory_(file), loading_(std::make_unique<Loading>(nullptr, threads, progress)) {
  loading_->file = &file;
  constexpr int64_t kTaskBytes = int64_t{32} << 20;
  struct Extent {
    int64_t offset;
    int64_t bytes;
  };
  std::vector<Extent> ranges;
  const auto offset_of = [&](const PlannedWeight& weight) { return loading_->offset_of(weight); };
  memory_.populate(0, offset_of(std::ranges::min(plan.weights, {}, offset_of)));
  for (const PlannedWeight* weight : index(plan, stays)) {
    if (ranges.empty() || ranges.back().offset + ranges.back().bytes != offset_of(*weight))
      ranges.push_back({offset_of(*weight), 0});
    ranges.back().bytes += weight->bytes();
    while (ranges.back().bytes > kTaskBytes) {
      const Extent whole = std::exchange(ranges.back(), {ranges.back().offset, kTaskBytes});
      ranges.push_back({whole.offset + kTaskBytes, whole.bytes - kTaskBytes});
    }
  }
  for (std::span left(ranges); !left.empty();) {
    const std::span round = left.first(std::min<size_t>(2L * threads, left.size()));
    loading_->pool.run(static_cast<int>(round.size()), [&](int task, int) {
      memory_.populate(round[task].offset, round[task].bytes);
    });
    for (const Extent& range : round) loading_->advance(range.bytes);
    left = left.subspan(round.size());
  }
  if (loading_->passing.empty()) finish_loading();
}

WeightStore::~WeightStore() = default;

void WeightStore::finish_loading() { loading_.reset(); }

// Returns those that stay.
std::vector<const PlannedWeight*> WeightStore::index(const WeightPlan& plan, const Stays& stays) {
  std::vector<const PlannedWeight*> staying;
  for (const PlannedWeight& weight : plan.weights) {
    loading_->total += weight.bytes();
    if (stays && !stays(weight.spec)) {
      loading_->passing[weight.spec.name] = &weight;
    } else {
      weights_[weight.spec.name] = {weight.layout, memory_.data() + loading_->offset_of(weight)};
      staying.push_back(&weight);
    }
  }
  return staying;
}

bool WeightStore::has(const std::string& name) const {
  return weights_.contains(name) || (loading_ && loading_->passing.contains(name));
}

PackedMatrix WeightStore::matrix(const std::string& name) const {
  if (!loading_ || weights_.contains(name)) return weights_.at(name);
  const PlannedWeight& weight = *loading_->passing.at(name);
  loading_->advance(weight.bytes());
  const File* file = loading_->file;
  if (file != nullptr && weight.layout.format == weight.cutout.whole.format)
    return {weight.layout, memory_.data() + loading_->offset_of(weight)};
  loading_->latest = Mapping(weight.bytes(), Mapping::Pages::kHuge);
  if (file != nullptr) {
    cut_weight(weight, *file, loading_->pool, loading_->latest.data());
  } else {
    loading_->pack(weight, loading_->pool, loading_->latest.data());
  }
  return {weight.layout, loading_->latest.data()};
}

std::span<const float> WeightStore::vector(const std::string& name) const {
  const PackedMatrix weight = matrix(name);
  return {reinterpret_cast<const float*>(weight.data), static_cast<size_t>(weight.layout.rows)};
}

}  // namespace abyssal
