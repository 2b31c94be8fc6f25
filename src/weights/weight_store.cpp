#include "weights/weight_store.h"

#include <utility>

#include "weights/cutter.h"
#include "weights/mapped_weights.h"
#include "weights/pack.h"
#include "weights/parallel_loader.h"

namespace abyssal {

struct WeightStore::Loading {
  Loading(const OpenWeight& open, const LoadSettings& settings)
      : loader(open, settings.threads, settings.way), progress(settings.progress) {}

  void advance(int64_t bytes) {
    done += bytes;
    if (progress) progress(done, total);
  }

  ParallelLoader loader;
  Progress progress;
  int64_t total = 0;
  int64_t done = 0;
  std::unordered_map<std::string, const PlannedWeight*> passing;
  Mapping latest;
  const PlannedWeight* borrowed = nullptr;  // The latest, if it is used where it is mapped.
};

WeightStore::WeightStore(const WeightPlan& plan, WeightSource& source,
                         const LoadSettings& settings) {
  const auto open_table = [&](const PlannedWeight& weight) { return RowTable(weight, source); };
  settle(plan, packing_from(source), open_table, settings);
}

WeightStore::WeightStore(const WeightPlan& plan, std::shared_ptr<const Safetensors> file,
                         const LoadSettings& settings)
    : file_(std::move(file)) {
  if (plan.is_shard || !plan.may_map || !settings.pools.empty()) {
    unmapped_ = std::make_unique<CheckedFile>(*file_);
  } else {
    mapped_ = std::make_unique<MappedWeights>(file_, settings.threads);
  }
  const auto open_table = [&](const PlannedWeight& weight) {
    return RowTable(weight, file_->file());
  };
  settle(plan, cutting_from(mapped_ ? mapped_->file() : *unmapped_), open_table, settings);
}

void WeightStore::settle(const WeightPlan& plan, const OpenWeight& open,
                         const OpenTable& open_table, const LoadSettings& settings) {
  loading_ = std::make_unique<Loading>(open, settings);
  loading_->total = settings.pools.bytes();
  int64_t packed_bytes = 0;
  for (const PlannedWeight& weight : plan.weights) {
    if (!weight.stays_in_file()) loading_->total += weight.bytes();
    if (weight.residence == Residence::kHost) packed_bytes += weight.bytes();
  }
  packed_ = Mapping(packed_bytes, Mapping::Pages::kHuge);

  std::vector<ParallelLoader::Job> to_pack;
  std::vector<const PlannedWeight*> in_place;
  std::vector<RowTable> tables;
  std::byte* next = packed_.data();
  for (const PlannedWeight& weight : plan.weights) {
    const std::string& name = weight.spec.name;
    switch (weight.residence) {
      case Residence::kDevice:
        loading_->passing[name] = &weight;
        break;
      case Residence::kHost:
        if (weight.row_type) {
          load_table(tables.emplace_back(open_table(weight)), next);
        } else {
          weights_[name] = {weight.layout, next};
          to_pack.push_back({&weight, next});
        }
        next += weight.bytes();
        break;
      case Residence::kMapped:
        weights_[name] = {weight.layout, mapped_->bytes_of(weight)};
        in_place.push_back(&weight);
        break;
      case Residence::kStreamed:
        weights_[name] = {weight.layout, nullptr};
        break;
      case Residence::kLookedUp:
        tables.push_back(open_table(weight));
    }
  }
  if (!tables.empty()) tables_ = std::make_unique<RowStore>(std::move(tables), settings.threads);
  const auto advance = [&](int64_t bytes) { loading_->advance(bytes); };
  loading_->loader.load(to_pack, advance);
  if (mapped_) mapped_->keep(in_place, loading_->loader.pool(), advance);
  if (!settings.pools.empty()) {
    ThreadPool& pool = loading_->loader.pool();
    streamed_ = std::make_unique<ExpertStore>(plan, settings.pools, open, pool, settings.threads);
    streamed_->take_memory(pool, advance);
  }
  if (loading_->passing.empty()) finish_loading();
}

void WeightStore::load_table(RowTable& table, std::byte* memory) {
  constexpr int kRowsInRound = 1 << 20;
  for (Range rows; rows.end() < table.rows();) {
    rows = {rows.end(), std::min(kRowsInRound, table.rows() - rows.end())};
    table.copy(rows, memory + rows.first * table.row_bytes(), loading_->loader.pool());
    loading_->advance(rows.count * table.row_bytes());
  }
  loading_->advance(-table.rows() * table.row_bytes() & 63);  // Its padding.
  table.move_to(memory);
}

WeightStore::~WeightStore() = default;

void WeightStore::finish_loading() {
  if (loading_) return_borrowed();
  loading_.reset();
  require_unchanged();
  if (weights_.empty()) mapped_.reset();
  if (streamed_) return;
  unmapped_.reset();
  if (!tables_) file_.reset();
}

void WeightStore::end_pass() {
  try {
    if (tables_) tables_->end_pass();
  } catch (...) {
    if (streamed_) streamed_->end_pass();
    throw;
  }
  if (streamed_) streamed_->end_pass();
}

std::string WeightStore::failure() const {
  if (std::string reason = tables_ ? tables_->failure() : ""; !reason.empty()) return reason;
  if (streamed_) return streamed_->failure();
  return mapped_ ? mapped_->failure() : "";
}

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
    mapped_->borrow(weight, loading_->loader.pool());
    loading_->borrowed = &weight;
    return {weight.layout, mapped_->bytes_of(weight)};
  }
  loading_->latest = Mapping(weight.bytes(), Mapping::Pages::kHuge);
  loading_->loader.load(weight, loading_->latest.data());
  return {weight.layout, loading_->latest.data()};
}

View<const float> WeightStore::floats(const std::string& name) const {
  const auto [layout, data] = matrix(name);
  const auto* values = reinterpret_cast<const float*>(data);
  return layout.columns == 0 ? View<const float>::contiguous(values, 1, layout.rows)
                             : View<const float>::contiguous(values, layout.rows, layout.columns);
}

}  // namespace abyssal
