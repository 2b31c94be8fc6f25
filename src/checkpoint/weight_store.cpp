#include "checkpoint/weight_store.h"

#include <utility>

#include "checkpoint/cutter.h"
#include "checkpoint/mapped_weights.h"
#include "checkpoint/pack.h"

namespace abyssal {

struct WeightStore::Loading {
  Loading(Pack pack, int threads, Progress progress)
      : pack(std::move(pack)), pool(threads), progress(std::move(progress)) {}

  void advance(int64_t bytes) {
    done += bytes;
    if (progress) progress(done, total);
  }

  Pack pack;
  ThreadPool pool;
  Progress progress;
  int64_t total = 0;
  int64_t done = 0;
  std::unordered_map<std::string, const PlannedWeight*> passing;
  Mapping latest;
  const PlannedWeight* borrowed = nullptr;  // The latest, if it is used where it is mapped.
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

WeightStore::WeightStore(const WeightPlan& plan, std::shared_ptr<const Safetensors> file,
                         int threads, const Progress& progress, const Stays& stays)
    : mapped_(std::make_unique<MappedWeights>(std::move(file), threads)),
      loading_(std::make_unique<Loading>(
          [&file = mapped_->file()](const PlannedWeight& weight, ThreadPool& pool, std::byte* out) {
            cut_weight(weight, file, pool, out);
          },
          threads, progress)) {
  mapped_->keep(index(plan, stays), loading_->pool,
                [&](int64_t bytes) { loading_->advance(bytes); });
  if (loading_->passing.empty()) finish_loading();
}

WeightStore::~WeightStore() = default;

void WeightStore::finish_loading() {
  if (loading_) return_borrowed();
  loading_.reset();
  require_unchanged();
  if (weights_.empty()) mapped_.reset();
}

std::string WeightStore::failure() const { return mapped_ ? mapped_->failure() : ""; }

void WeightStore::require_unchanged() {
  if (mapped_) mapped_->require_unchanged();
}

// Returns those that stay.
std::vector<const PlannedWeight*> WeightStore::index(const WeightPlan& plan, const Stays& stays) {
  std::vector<const PlannedWeight*> staying;
  for (const PlannedWeight& weight : plan.weights) {
    loading_->total += weight.bytes();
    if (stays && !stays(weight.spec)) {
      loading_->passing[weight.spec.name] = &weight;
    } else {
      weights_[weight.spec.name] = {
          weight.layout, mapped_ ? mapped_->bytes_of(weight) : memory_.data() + weight.offset};
      staying.push_back(&weight);
    }
  }
  return staying;
}

bool WeightStore::has(const std::string& name) const {
  return weights_.contains(name) || (loading_ && loading_->passing.contains(name));
}

// Pages that stay mapped would count as memory in use.
void WeightStore::return_borrowed() const {
  if (const PlannedWeight* weight = std::exchange(loading_->borrowed, nullptr))
    mapped_->let_go(*weight);
}

PackedMatrix WeightStore::matrix(const std::string& name) const {
  if (!loading_ || weights_.contains(name)) return weights_.at(name);
  const PlannedWeight& weight = *loading_->passing.at(name);
  loading_->advance(weight.bytes());
  return_borrowed();
  if (mapped_ && weight.layout.format == weight.cutout.whole.format) {
    mapped_->borrow(weight, loading_->pool);
    loading_->borrowed = &weight;
    return {weight.layout, mapped_->bytes_of(weight)};
  }
  loading_->latest = Mapping(weight.bytes(), Mapping::Pages::kHuge);
  loading_->pack(weight, loading_->pool, loading_->latest.data());
  return {weight.layout, loading_->latest.data()};
}

std::span<const float> WeightStore::vector(const std::string& name) const {
  const PackedMatrix weight = matrix(name);
  return {reinterpret_cast<const float*>(weight.data), static_cast<size_t>(weight.layout.rows)};
}

}  // namespace abyssal
