#include "weights/weight_store.h"

#include <utility>

#include "weights/cutter.h"
#include "weights/mapped_weights.h"
#include "weights/pack.h"

namespace abyssal {

struct WeightStore::Loading {
  Loading(int threads, Progress progress) : pool(threads), progress(std::move(progress)) {}

  void advance(int64_t bytes) {
    done += bytes;
    if (progress) progress(done, total);
  }

  std::function<void(const PlannedWeight&, std::byte* out)> pack;
  std::optional<CheckedFile> unmapped;
  ThreadPool pool;
  Progress progress;
  int64_t total = 0;
  int64_t done = 0;
  std::unordered_map<std::string, const PlannedWeight*> passing;
  Mapping latest;
  const PlannedWeight* borrowed = nullptr;  // The latest, if it is used where it is mapped.
};

WeightStore::WeightStore(const WeightPlan& plan, WeightSource& source, int threads,
                         const Progress& progress)
    : loading_(std::make_unique<Loading>(threads, progress)) {
  loading_->pack = [&source, &pool = loading_->pool](const PlannedWeight& weight, std::byte* out) {
    pack_weight(weight, source, pool, out);
  };
  settle(plan);
}

WeightStore::WeightStore(const WeightPlan& plan, std::shared_ptr<const Safetensors> file,
                         int threads, const Progress& progress)
    : loading_(std::make_unique<Loading>(threads, progress)) {
  if (!plan.is_shard) mapped_ = std::make_unique<MappedWeights>(file, threads);
  const CheckedFile& checked = mapped_ ? mapped_->file() : loading_->unmapped.emplace(*file);
  loading_->pack = [file = std::move(file), &checked, &pool = loading_->pool](
                       const PlannedWeight& weight, std::byte* out) {
    cut_weight(weight, checked, pool, out);
  };
  settle(plan);
}

void WeightStore::settle(const WeightPlan& plan) {
  int64_t packed_bytes = 0;
  for (const PlannedWeight& weight : plan.weights) {
    loading_->total += weight.bytes();
    if (weight.residence == Residence::kHost) packed_bytes += weight.bytes();
  }
  packed_ = Mapping(packed_bytes, Mapping::Pages::kHuge);

  std::vector<const PlannedWeight*> in_place;
  std::byte* next = packed_.data();
  for (const PlannedWeight& weight : plan.weights) {
    const std::string& name = weight.spec.name;
    switch (weight.residence) {
      case Residence::kDevice:
        loading_->passing[name] = &weight;
        break;
      case Residence::kHost:
        weights_[name] = {weight.layout, next};
        loading_->pack(weight, next);
        loading_->advance(weight.bytes());
        next += weight.bytes();
        break;
      case Residence::kMapped:
        weights_[name] = {weight.layout, mapped_->bytes_of(weight)};
        in_place.push_back(&weight);
    }
  }
  if (mapped_)
    mapped_->keep(in_place, loading_->pool, [&](int64_t bytes) { loading_->advance(bytes); });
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
  if (mapped_ && weight.layout.format == weight.shard.whole.format) {
    mapped_->borrow(weight, loading_->pool);
    loading_->borrowed = &weight;
    return {weight.layout, mapped_->bytes_of(weight)};
  }
  loading_->latest = Mapping(weight.bytes(), Mapping::Pages::kHuge);
  loading_->pack(weight, loading_->latest.data());
  return {weight.layout, loading_->latest.data()};
}

View<const float> WeightStore::floats(const std::string& name) const {
  const auto [layout, data] = matrix(name);
  const auto* values = reinterpret_cast<const float*>(data);
  return layout.columns == 0 ? View<const float>::contiguous(values, 1, layout.rows)
                             : View<const float>::contiguous(values, layout.rows, layout.columns);
}

}  // namespace abyssal
