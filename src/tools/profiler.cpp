#include "tools/profiler.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/stopwatch.h"
#include "formats/names.h"

namespace abyssal {

double product_peak(WeightFormat format, const Ceilings& ceilings) {
  if (!is_integer(format)) return ceilings.f32_multiply_adds_per_second;
  // Every integer format scales its blocks, and wide levels also need products of whole bytes.
  const double scaled = ceilings.int8_multiply_adds_per_second;
  if (traits(format).largest_level() <= 32) return scaled;
  return std::min(scaled, ceilings.q8_multiply_adds_per_second);
}

struct Profiler::Work {
  std::string name;
  int64_t bytes = 0;
  std::map<WeightFormat, int64_t> multiply_adds = {};
  int64_t pairs = 0;  // Of a row and a key.

  void add_product(const Matrix& weights, int64_t rows) {
    const MatrixLayout& layout = weights.layout();
    bytes += layout.bytes();
    multiply_adds[layout.format] += rows * layout.heads * layout.rows * layout.columns;
  }
};

template <typename Call, typename Count>
void Profiler::measure(const Call& call, const Count& count) {
  if (!ceilings_) return call();
  const Ceilings ceilings = *ceilings_;
  inner_->synchronize();
  const double seconds = seconds_taken([&] {
    call();
    inner_->synchronize();
  });
  const Work work = count();
  OperationProfile& profile = profiles_[work.name];
  double arithmetic_seconds = 0;
  for (const auto& [format, multiply_adds] : work.multiply_adds) {
    profile.multiply_adds += multiply_adds;
    arithmetic_seconds += static_cast<double>(multiply_adds) / product_peak(format, ceilings);
  }
  profile.operation = work.name;
  profile.calls += 1;
  profile.seconds += seconds;
  profile.bytes += work.bytes;
  profile.least_seconds += std::max(
      arithmetic_seconds, static_cast<double>(work.bytes) / ceilings.read_bytes_per_second);
}

template <typename Call>
void Profiler::measure_rows(const char* name, Tensor rows, const Call& call) {
  measure(call, [&] { return Work{name, int64_t{4} * rows.rows * rows.heads * rows.width}; });
}

std::vector<OperationProfile> Profiler::stop() {
  ceilings_.reset();
  std::vector<OperationProfile> sorted;
  for (const auto& [name, profile] : std::exchange(profiles_, {})) sorted.push_back(profile);
  std::ranges::sort(sorted, std::greater(), &OperationProfile::seconds);
  return sorted;
}

std::unique_ptr<Cache> Profiler::make_cache(const CacheSpec& spec, int pages) {
  std::unique_ptr<Cache> cache = inner_->make_cache(spec, pages);
  specs_[cache.get()] = spec;
  return cache;
}

// The times include waiting for slower ranks.
class Profiler::TimedCommunicator final : public Communicator {
 public:
  TimedCommunicator(Profiler& profiler, std::unique_ptr<Communicator> inner)
      : profiler_(profiler), inner_(std::move(inner)) {}

  void sum(Tensor x) override {
    profiler_.measure_rows("sum over ranks", x, [&] { inner_->sum(x); });
  }
  void collect(Tensor x, std::span<const int> cuts) override {
    profiler_.measure_rows("collect logits", x, [&] { inner_->collect(x, cuts); });
  }
  void finish() override { inner_->finish(); }

 private:
  Profiler& profiler_;
  std::unique_ptr<Communicator> inner_;
};

std::unique_ptr<Communicator> Profiler::connect(Job& job) {
  return std::make_unique<TimedCommunicator>(*this, inner_->connect(job));
}

void Profiler::prepare(const Batch& batch) {
  batch_ = &batch;
  inner_->prepare(batch);
}

void Profiler::embed(const Matrix& table, IndexTensor tokens, Tensor out) {
  measure_rows("embed", out, [&] { inner_->embed(table, tokens, out); });
}

void Profiler::gather_rows(Tensor x, IndexTensor rows, Tensor out) {
  measure_rows("gather_rows", out, [&] { inner_->gather_rows(x, rows, out); });
}

void Profiler::add(Tensor x, float factor, Tensor sum) {
  measure_rows("add", sum, [&] { inner_->add(x, factor, sum); });
}

void Profiler::silu_multiply(Tensor gate, Tensor up) {
  measure_rows("silu_multiply", gate, [&] { inner_->silu_multiply(gate, up); });
}

void Profiler::rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) {
  measure_rows("rms_norm", x, [&] { inner_->rms_norm(x, weight, epsilon, out); });
}

void Profiler::layer_norm(Tensor x, Tensor weight, Tensor bias, float epsilon) {
  measure_rows("layer_norm", x, [&] { inner_->layer_norm(x, weight, bias, epsilon); });
}

void Profiler::hadamard(Tensor x) {
  measure_rows("hadamard", x, [&] { inner_->hadamard(x); });
}

void Profiler::rope(Tensor x, Tensor angles, RopeLayout layout) {
  measure_rows("rope", x, [&] { inner_->rope(x, angles, layout); });
}

void Profiler::route(Tensor logits, Tensor bias, const RouterSpec& spec, const Routing& out) {
  measure_rows("route", logits, [&] { inner_->route(logits, bias, spec, out); });
}

void Profiler::write_cache(Cache& cache, Tensor first, Tensor second) {
  measure_rows("write_cache", first, [&] { inner_->write_cache(cache, first, second); });
}

void Profiler::write_index_keys(Cache& cache, Tensor keys) {
  measure_rows("write_index_keys", keys, [&] { inner_->write_index_keys(cache, keys); });
}

void Profiler::linear(Tensor x, const Matrix& weight, Tensor out) {
  measure([&] { inner_->linear(x, weight, out); },
          [&] {
            const MatrixLayout& layout = weight.layout();
            const std::string heads = layout.heads > 1 ? concat(layout.heads, 'x') : "";
            Work work{concat("linear ", name_of(layout.format), ' ', heads, layout.rows, 'x',
                             layout.columns)};
            work.add_product(weight, x.rows);
            return work;
          });
}

Profiler::Work Profiler::keys_read(std::string name, const Cache& cache, SegmentRange range,
                                   int most_keys) const {
  Work work{std::move(name)};
  const int64_t record_bytes = cache_bytes_per_token(specs_.at(&cache));
  for (const Segment& segment : std::span(batch_->segments).subspan(range.first, range.count)) {
    int64_t pairs = 0;
    for (int keys = segment.cached + 1; keys <= segment.length(); ++keys)
      pairs += most_keys > 0 ? std::min(keys, most_keys) : keys;
    work.pairs += pairs;
    work.bytes += record_bytes * std::min<int64_t>(pairs, segment.length());
  }
  return work;
}

void Profiler::attend(const Cache& cache, SegmentRange range, const Queries& queries, Tensor out) {
  measure([&] { inner_->attend(cache, range, queries, out); },
          [&] {
            const int top_k = queries.selection.width;
            Work work = keys_read(top_k > 0 ? "attend, sparse" : "attend", cache, range, top_k);
            work.multiply_adds[WeightFormat::kF32] =
                work.pairs * out.heads * (specs_.at(&cache).key_width() + out.width);
            return work;
          });
}

void Profiler::attend_expanded(const Cache& cache, SegmentRange range, const Queries& queries,
                               const Matrix& key_up, const Matrix& value_up, Tensor out) {
  measure([&] { inner_->attend_expanded(cache, range, queries, key_up, value_up, out); },
          [&] {
            Work work = keys_read("attend_expanded", cache, range, 0);
            const int64_t keys = work.bytes / cache_bytes_per_token(specs_.at(&cache));
            work.multiply_adds[WeightFormat::kF32] =
                work.pairs * out.heads * (queries.first.width + queries.second.width + out.width);
            work.add_product(key_up, keys);
            work.add_product(value_up, keys);
            return work;
          });
}

void Profiler::select(const Cache& cache, SegmentRange range, Tensor queries, Tensor head_weights,
                      IndexTensor out) {
  measure([&] { inner_->select(cache, range, queries, head_weights, out); },
          [&] {
            Work work = keys_read("select", cache, range, 0);
            const bool integer = specs_.at(&cache).format == CacheFormat::kQ8;
            work.multiply_adds[integer ? WeightFormat::kQ8 : WeightFormat::kF32] =
                work.pairs * queries.heads * queries.width;
            return work;
          });
}

void Profiler::mlp(Tensor x, const Mlp& weights, Tensor out) {
  measure([&] { inner_->mlp(x, weights, out); },
          [&] {
            Work work{"mlp"};
            for (const auto* matrix : {&weights.gate, &weights.up, &weights.down})
              work.add_product(**matrix, x.rows);
            return work;
          });
}

// Calls product(work, expert, rows) for each expert that has rows.
template <typename Product>
Profiler::Work Profiler::experts_read(const char* name, const ExpertWork& work,
                                      const Product& product) {
  Work read{name};
  std::map<int32_t, int> rows_of;
  for (const int32_t expert : abyssal::download(*inner_, work.routing.experts))
    ++rows_of[work.index_of(expert)];
  rows_of.erase(-1);
  for (const auto& [expert, rows] : rows_of) product(read, work.routed[expert], rows);
  if (work.shared != nullptr) product(read, *work.shared, work.x.rows);
  return read;
}

void Profiler::begin_experts(const ExpertWork& work) {
  measure([&] { inner_->begin_experts(work); },
          [&] {
            return experts_read("experts, gate and up", work,
                                [](Work& read, const Mlp& mlp, int rows) {
                                  read.add_product(*mlp.gate, rows);
                                  read.add_product(*mlp.up, rows);
                                });
          });
}

void Profiler::finish_experts(const ExpertWork& work, Tensor out) {
  measure([&] { inner_->finish_experts(work, out); },
          [&] {
            return experts_read("experts, down", work, [](Work& read, const Mlp& mlp, int rows) {
              read.add_product(*mlp.down, rows);
            });
          });
}

}  // namespace abyssal
