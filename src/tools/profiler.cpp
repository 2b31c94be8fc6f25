#include "tools/profiler.h"

#include <algorithm>
#include <map>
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

namespace {

struct Work {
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

}  // namespace

class Profiler::Timed final : public Instrument {
 public:
  Timed(ModelRunner& runner, const Ceilings& ceilings)
      : device_(runner.device()),
        ops_(device_.operations()),
        communicator_(runner.communicator()),
        ceilings_(ceilings) {}

  void watch(const Batch& batch) override { batch_ = &batch; }
  const std::map<std::string, OperationProfile>& profiles() const { return profiles_; }

  void embed(const Matrix& table, IndexTensor tokens, Tensor out) override {
    measure_rows("embed", out, [&] { ops_.embed(table, tokens, out); });
  }

  void gather_rows(Tensor x, IndexTensor rows, Tensor out) override {
    measure_rows("gather_rows", out, [&] { ops_.gather_rows(x, rows, out); });
  }

  void add(Tensor x, float factor, Tensor sum) override {
    measure_rows("add", sum, [&] { ops_.add(x, factor, sum); });
  }

  void silu_multiply(Tensor gate, Tensor up, float limit) override {
    measure_rows("silu_multiply", gate, [&] { ops_.silu_multiply(gate, up, limit); });
  }

  void rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) override {
    measure_rows("rms_norm", x, [&] { ops_.rms_norm(x, weight, epsilon, out); });
  }

  void layer_norm(Tensor x, Tensor weight, Tensor bias, float epsilon) override {
    measure_rows("layer_norm", x, [&] { ops_.layer_norm(x, weight, bias, epsilon); });
  }

  void hadamard(Tensor x) override {
    measure_rows("hadamard", x, [&] { ops_.hadamard(x); });
  }

  void rope(Tensor x, Tensor angles, RopeLayout layout) override {
    measure_rows("rope", x, [&] { ops_.rope(x, angles, layout); });
  }

  void route(Tensor logits, Tensor bias, const RouterSpec& spec, const Routing& out) override {
    measure_rows("route", logits, [&] { ops_.route(logits, bias, spec, out); });
  }

  void route_by_token(Tensor logits, IndexTensor table, IndexTensor tokens, const RouterSpec& spec,
                      const Routing& out) override {
    measure_rows("route", logits, [&] { ops_.route_by_token(logits, table, tokens, spec, out); });
  }

  void weigh_streams(Tensor streams, const StreamWeights& weights, const StreamSpec& spec,
                     Tensor mix) override {
    measure([&] { ops_.weigh_streams(streams, weights, spec, mix); },
            [&] {
              const int64_t width = weights.projection.width;
              return Work{"weigh_streams",
                          4 * width * (mix.width + mix.rows),
                          {{WeightFormat::kF32, width * mix.width * mix.rows}}};
            });
  }

  void read_streams(Tensor streams, Tensor mix, Tensor out) override {
    measure_rows("read_streams", streams, [&] { ops_.read_streams(streams, mix, out); });
  }

  void write_streams(Tensor branch, Tensor mix, Tensor streams) override {
    measure_rows("write_streams", streams, [&] { ops_.write_streams(branch, mix, streams); });
  }

  void compress(KvCache& cache, Tensor inputs, Tensor bias, Tensor out) override {
    measure_rows("compress", inputs, [&] { ops_.compress(cache, inputs, bias, out); });
  }

  void write_cache(KvCache& cache, Tensor first, Tensor second) override {
    measure_rows("write_cache", first, [&] { ops_.write_cache(cache, first, second); });
  }

  void write_index_keys(KvCache& cache, Tensor keys) override {
    measure_rows("write_index_keys", keys, [&] { ops_.write_index_keys(cache, keys); });
  }

  void linear(Tensor x, const Matrix& weight, Tensor out) override {
    measure([&] { ops_.linear(x, weight, out); },
            [&] {
              const MatrixLayout& layout = weight.layout();
              const std::string heads = layout.heads > 1 ? concat(layout.heads, 'x') : "";
              Work work{concat("linear ", name_of(layout.format), ' ', heads, layout.rows, 'x',
                               layout.columns)};
              work.add_product(weight, x.rows);
              return work;
            });
  }

  void attend(const KvCache& cache, SegmentRange range, const Queries& queries,
              Tensor out) override {
    measure([&] { ops_.attend(cache, range, queries, out); },
            [&] {
              const int top_k = queries.selection.width;
              Work work = keys_read(top_k > 0 ? "attend, sparse" : "attend", cache, range, top_k);
              work.multiply_adds[WeightFormat::kF32] =
                  work.pairs * out.heads * (cache.spec().key_width() + out.width);
              return work;
            });
  }

  void attend_windowed(const KvCache& window, const KvCache* entries, SegmentRange range,
                       const Queries& queries, Tensor out) override {
    measure([&] { ops_.attend_windowed(window, entries, range, queries, out); },
            [&] {
              Work work = keys_read("attend window", window, range, window.spec().window);
              if (entries != nullptr) {
                const Work more = keys_read("", *entries, range, queries.selection.width);
                work.name += concat(" + ", entries->spec().ratio, ":1");
                work.bytes += more.bytes;
                work.pairs += more.pairs;
              }
              work.multiply_adds[WeightFormat::kF32] = work.pairs * out.heads * 2 * out.width;
              return work;
            });
  }

  void attend_expanded(const KvCache& cache, SegmentRange range, const Queries& queries,
                       const Matrix& key_up, const Matrix& value_up, Tensor out) override {
    measure([&] { ops_.attend_expanded(cache, range, queries, key_up, value_up, out); },
            [&] {
              Work work = keys_read("attend_expanded", cache, range, 0);
              const int64_t keys = work.bytes / device_.record_bytes(cache.spec());
              work.multiply_adds[WeightFormat::kF32] =
                  work.pairs * out.heads * (queries.first.width + queries.second.width + out.width);
              work.add_product(key_up, keys);
              work.add_product(value_up, keys);
              return work;
            });
  }

  void select(const KvCache& cache, SegmentRange range, Tensor queries, Tensor head_weights,
              IndexTensor out) override {
    measure([&] { ops_.select(cache, range, queries, head_weights, out); },
            [&] {
              Work work = keys_read("select", cache, range, 0);
              const bool integer = cache.spec().format == CacheFormat::kQ8;
              work.multiply_adds[integer ? WeightFormat::kQ8 : WeightFormat::kF32] =
                  work.pairs * queries.heads * queries.width;
              return work;
            });
  }

  void mlp(Tensor x, const Mlp& weights, Tensor out) override {
    measure([&] { ops_.mlp(x, weights, out); },
            [&] {
              Work work{"mlp"};
              for (const auto* matrix : {&weights.gate, &weights.up, &weights.down})
                work.add_product(**matrix, x.rows);
              return work;
            });
  }

  void begin_experts(const ExpertWork& work) override {
    if (work.on_disk != nullptr) return ops_.begin_experts(work);  // They all run at the finish.
    measure([&] { ops_.begin_experts(work); },
            [&] {
              return experts_read("experts, gate and up", work,
                                  [](Work& read, const Mlp& mlp, int rows) {
                                    read.add_product(*mlp.gate, rows);
                                    read.add_product(*mlp.up, rows);
                                  });
            });
  }

  void finish_experts(const ExpertWork& work, Tensor out) override {
    measure([&] { ops_.finish_experts(work, out); },
            [&] {
              const bool whole = work.on_disk != nullptr;
              return experts_read(whole ? "experts, with waits for the disk" : "experts, down",
                                  work, [&](Work& read, const Mlp& mlp, int rows) {
                                    if (whole) read.add_product(*mlp.gate, rows);
                                    if (whole) read.add_product(*mlp.up, rows);
                                    read.add_product(*mlp.down, rows);
                                  });
            });
  }

  void guess_experts(const ExpertWork& work) override { ops_.guess_experts(work); }

  void sample(Tensor logits, std::span<const SamplingParams> draws,
              std::span<Token> tokens) override {
    measure_rows("sample", logits, [&] { ops_.sample(logits, draws, tokens); });
  }

  // These times include waiting for slower ranks.
  void all_reduce(Tensor x) override {
    measure_rows("all_reduce", x, [&] { communicator_.all_reduce(x); });
  }

  void gather(Tensor x, std::span<const int> cuts) override {
    measure_rows("gather logits", x, [&] { communicator_.gather(x, cuts); });
  }

 private:
  template <typename Call, typename Count>
  void measure(const Call& call, const Count& count) {
    device_.synchronize();
    const double seconds = seconds_taken([&] {
      call();
      device_.synchronize();
    });
    const Work work = count();
    OperationProfile& profile = profiles_[work.name];
    double arithmetic_seconds = 0;
    for (const auto& [format, multiply_adds] : work.multiply_adds) {
      profile.multiply_adds += multiply_adds;
      arithmetic_seconds += static_cast<double>(multiply_adds) / product_peak(format, ceilings_);
    }
    profile.operation = work.name;
    profile.calls += 1;
    profile.seconds += seconds;
    profile.bytes += work.bytes;
    profile.least_seconds += std::max(
        arithmetic_seconds, static_cast<double>(work.bytes) / ceilings_.read_bytes_per_second);
  }

  template <typename Call>
  void measure_rows(const char* name, Tensor rows, const Call& call) {
    measure(call, [&] { return Work{name, int64_t{4} * rows.rows * rows.heads * rows.width}; });
  }

  Work keys_read(std::string name, const KvCache& cache, SegmentRange range, int most_keys) const {
    Work work{std::move(name)};
    const int64_t record_bytes = device_.record_bytes(cache.spec());
    for (const Segment& segment : std::span(batch_->segments).subspan(range.first, range.count)) {
      int64_t pairs = 0;
      for (int tokens = segment.cached + 1; tokens <= segment.length(); ++tokens) {
        const int keys = cache.spec().records_in(tokens);
        pairs += most_keys > 0 ? std::min(keys, most_keys) : keys;
      }
      work.pairs += pairs;
      work.bytes +=
          record_bytes * std::min<int64_t>(pairs, cache.spec().records_in(segment.length()));
    }
    return work;
  }

  // Calls product(work, expert, rows) for each expert that has rows.
  template <typename Product>
  Work experts_read(const char* name, const ExpertWork& work, const Product& product) {
    Work read{name};
    std::map<int32_t, int> rows_of;
    for (const int32_t expert : download(device_, work.routing.experts))
      ++rows_of[work.index_of(expert)];
    rows_of.erase(-1);
    for (const auto& [expert, rows] : rows_of) product(read, work.routed[expert], rows);
    if (work.shared != nullptr) product(read, *work.shared, work.x.rows);
    return read;
  }

  Device& device_;
  Operations& ops_;
  Communicator& communicator_;
  Ceilings ceilings_;
  const Batch* batch_ = nullptr;
  std::map<std::string, OperationProfile> profiles_;
};

Profiler::Profiler(ModelRunner& runner, const Ceilings& ceilings)
    : runner_(runner), timed_(std::make_unique<Timed>(runner, ceilings)) {}

Profiler::~Profiler() { runner_.instrument(nullptr); }

void Profiler::run(const Batch& batch, const LogitsReader& reader) {
  runner_.instrument(timed_.get());
  runner_.run(batch, reader);
}

std::vector<OperationProfile> Profiler::results() const {
  std::vector<OperationProfile> sorted;
  for (const auto& [name, profile] : timed_->profiles()) sorted.push_back(profile);
  std::ranges::sort(sorted, std::greater(), &OperationProfile::seconds);
  return sorted;
}

}  // namespace abyssal
