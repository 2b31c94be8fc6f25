#include "tools/profiler.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <utility>

#include "core/error.h"
#include "core/stopwatch.h"
#include "formats/names.h"

namespace abyssal {

class Profiler::Timed final : public Instrument {
 public:
  Timed(ModelRunner& runner, ThreadPool* pool)
      : device_(runner.device()),
        ops_(device_.operations()),
        communicator_(runner.communicator()),
        pool_(pool) {
    if (pool_ != nullptr) pool_->record(&regions_);
  }
  Timed(Timed&&) = delete;
  ~Timed() override {
    if (pool_ != nullptr) pool_->record(nullptr);
  }

  void watch(const Batch& batch) override { batch_ = &batch; }
  void start_pass() {
    regions_.clear();  // Those that filled the cache.
    last_end_ = Clock::now();
  }
  std::vector<Call> take_calls() { return std::move(calls_); }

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
              Work work{"weigh_streams", 4 * width * mix.width};
              work.add(Arithmetic::kF32, width * mix.width * mix.rows);
              return work;
            });
  }

  void read_streams(Tensor streams, Tensor mix, Tensor out) override {
    measure_rows("read_streams", streams, [&] { ops_.read_streams(streams, mix, out); });
  }

  void write_streams(Tensor branch, Tensor mix, Tensor streams) override {
    measure_rows("write_streams", streams, [&] { ops_.write_streams(branch, mix, streams); });
  }

  void recall(Tensor memory, Tensor weights, float epsilon, Tensor streams) override {
    measure_rows("recall", streams, [&] { ops_.recall(memory, weights, epsilon, streams); });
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

  void linear_in_part(Tensor x, const Matrix& weight, std::span<const int32_t> panels,
                      Tensor out) override {
    measure([&] { ops_.linear_in_part(x, weight, panels, out); },
            [&] {
              const MatrixLayout& layout = weight.layout();
              Work work{"linear_in_part", std::ssize(panels) * layout.panel_bytes()};
              work.add(arithmetic_of(layout.format),
                       std::ssize(panels) * kPanelRows * layout.columns * x.rows);
              return work;
            });
  }

  void attend(const KvCache& cache, SegmentRange range, const Queries& queries,
              Tensor out) override {
    measure([&] { ops_.attend(cache, range, queries, out); },
            [&] {
              const int top_k = queries.selection.width;
              Work work{top_k > 0 ? "attend, sparse" : "attend"};
              const int64_t pairs = read_keys(work, cache, range, top_k);
              work.add(arithmetic_of(cache.spec()),
                       pairs * out.heads * (cache.spec().key_width() + out.width));
              return work;
            });
  }

  void attend_windowed(const KvCache& window, const KvCache* entries, SegmentRange range,
                       const Queries& queries, Tensor out) override {
    measure([&] { ops_.attend_windowed(window, entries, range, queries, out); },
            [&] {
              Work work{"attend window"};
              int64_t pairs = read_keys(work, window, range, window.spec().window);
              if (entries != nullptr) {
                work.name += concat(" + ", entries->spec().ratio, ":1");
                pairs += read_keys(work, *entries, range, queries.selection.width);
              }
              work.add(arithmetic_of(window.spec()), pairs * out.heads * 2 * out.width);
              return work;
            });
  }

  void attend_expanded(const KvCache& cache, SegmentRange range, const Queries& queries,
                       const Matrix& key_up, const Matrix& value_up, Tensor out) override {
    measure(
        [&] { ops_.attend_expanded(cache, range, queries, key_up, value_up, out); },
        [&] {
          Work work{"attend_expanded"};
          const RecordSpec& spec = cache.spec();
          const int64_t pairs = read_keys(work, cache, range, 0);
          const int64_t keys = work.bytes / device_.record_bytes(spec);
          const Arithmetic own = arithmetic_of(spec.format, {spec.first_width, queries.first.width,
                                                             queries.second.width, out.width});
          work.add(own,
                   pairs * out.heads * (queries.first.width + queries.second.width + out.width));
          for (const Matrix* weights : {&key_up, &value_up}) {
            const WeightFormat format = weights->layout().format;
            work.add_product(
                *weights, keys,
                own == Arithmetic::kAttention && !is_integer(format) ? own : arithmetic_of(format));
          }
          return work;
        });
  }

  void select(const KvCache& cache, SegmentRange range, Tensor queries, Tensor head_weights,
              IndexTensor out) override {
    measure([&] { ops_.select(cache, range, queries, head_weights, out); },
            [&] { return scoring(cache, range, queries, out.width, INT32_MAX); });
  }

  void select_in_levels(const KvCache& cache, SegmentRange range, Tensor queries,
                        Tensor head_weights, const Candidates& candidates,
                        IndexTensor out) override {
    const int most =
        candidates.are_given ? candidates.blocks.width * candidates.block_keys : INT32_MAX;
    measure([&] { ops_.select_in_levels(cache, range, queries, head_weights, candidates, out); },
            [&] { return scoring(cache, range, queries, out.width, most); });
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
    // These all run at the finish.
    if (work.on_disk != nullptr || work.is_offloaded) return ops_.begin_experts(work);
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
              const bool whole = work.on_disk != nullptr || work.is_offloaded;
              const char* name = work.on_disk != nullptr ? "experts, with waits for the disk"
                                 : whole                 ? "experts in RAM"
                                                         : "experts, down";
              return experts_read(name, work, [&](Work& read, const Mlp& mlp, int rows) {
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
  using Clock = std::chrono::steady_clock;

  template <typename Body, typename Count>
  void measure(const Body& body, const Count& count) {
    device_.synchronize();
    const double before = std::chrono::duration<double>(Clock::now() - last_end_).count();
    const double seconds = seconds_taken([&] {
      body();
      device_.synchronize();
    });
    calls_.push_back({count(), seconds, before, std::exchange(regions_, {})});
    last_end_ = Clock::now();
  }

  template <typename Body>
  void measure_rows(const char* name, Tensor rows, const Body& body) {
    measure(body, [&] { return Work{name, int64_t{4} * rows.rows * rows.heads * rows.width}; });
  }

  Work scoring(const KvCache& cache, SegmentRange range, Tensor queries, int top_k,
               int most) const {
    Work work{"select"};
    const CacheFormat format = cache.spec().format;
    work.add(format == CacheFormat::kQ8    ? Arithmetic::kWideCodes
             : format == CacheFormat::kF32 ? Arithmetic::kF32
                                           : Arithmetic::kBf16,
             read_keys(work, cache, range, most, top_k) * queries.heads * queries.width);
    return work;
  }

  // Adds the bytes of the keys, and returns how many pairs they make with the rows. Unless `most`
  // is 0, a row takes only so many. It takes none if it has no more than `unranked`.
  int64_t read_keys(Work& work, const KvCache& cache, SegmentRange range, int most,
                    int unranked = 0) const {
    int64_t all = 0;
    for (const Segment& segment : std::span(batch_->segments).subspan(range.first, range.count)) {
      int64_t pairs = 0;
      for (int tokens = segment.cached + 1; tokens <= segment.length(); ++tokens) {
        const int keys = cache.spec().records_in(tokens);
        pairs += keys <= unranked ? 0 : most > 0 ? std::min(keys, most) : keys;
      }
      all += pairs;
      work.bytes += device_.record_bytes(cache.spec()) *
                    std::min<int64_t>(pairs, cache.spec().records_in(segment.length()));
    }
    return all;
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
  ThreadPool* pool_;
  ThreadPool::Regions regions_;
  const Batch* batch_ = nullptr;
  Clock::time_point last_end_;
  std::vector<Call> calls_;
};

Profiler::Profiler(ModelRunner& runner, ThreadPool* pool)
    : runner_(runner), timed_(std::make_unique<Timed>(runner, pool)) {}

Profiler::~Profiler() { runner_.instrument(nullptr); }

void Profiler::run(const Batch& batch, const LogitsReader& reader) {
  runner_.instrument(timed_.get());
  timed_->start_pass();
  runner_.run(batch, reader);
}

std::vector<Profiler::Call> Profiler::take_calls() { return timed_->take_calls(); }

}  // namespace abyssal
