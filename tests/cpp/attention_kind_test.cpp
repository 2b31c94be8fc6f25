// A new kind of attention, added from this file alone. Its heads share one key and one value, it
// knows no positions, and its heads grow wider from layer to layer.
#include <barrier>
#include <future>
#include <numeric>

#include "check/suite.h"
#include "checkpoint/json.h"
#include "checkpoint/random_source.h"
#include "engine/engine_core.h"
#include "load/devices.h"
#include "load/report.h"
#include "model/sharding.h"
#include "model/weight_table.h"
#include "support.h"
#include "weights/converter.h"

namespace abyssal::toy {
namespace {

struct Config {
  int hidden = 0;
  int heads = 0;
  int layers = 0;
  int ratio = 1;  // These three only declare, for the tests of the load plan.
  int window = 0;
  bool needs_sampling = false;

  static int width(int layer) { return 8 * (layer + 1); }
  int widest() const { return width(layers - 1); }
};

class Block final : public AttentionBlock {
 public:
  Block(Tensor projected, Tensor attended, const Loader& weights, KvCache& cache)
      : projected_(projected),
        attended_(attended),
        cache_(cache),
        width_(cache.spec().first_width),
        input_(weights.projections("input")),
        output_(weights.matrix("output")) {}

  void write_kv(const Pass& pass, const Norm& input) override {
    const Tensor kvq = projected_.first_rows(input.x.rows);
    input_.apply(pass.ops, input, kvq);
    pass.ops.write_cache(cache_, kvq.columns(0, width_), kvq.columns(width_, width_));
  }

  void forward(const Pass& pass, const Norm& input, Tensor out) override {
    write_kv(pass, input);
    const int heads = output_->layout().columns / width_;
    const Tensor queries = projected_.first_rows(out.rows).columns(2 * width_, heads * width_);
    const Tensor attended = attended_.first_rows(out.rows).columns(0, heads * width_);
    pass.ops.attend(cache_, pass.segments, {queries.split_heads(heads), {}},
                    attended.split_heads(heads));
    pass.ops.linear(attended, *output_, out);
  }

 private:
  Tensor projected_;
  Tensor attended_;
  KvCache& cache_;
  int width_;
  Projections input_;
  std::unique_ptr<Matrix> output_;
};

class Scratch final : public AttentionWorkspace {
 public:
  Scratch(const Config& config, Arena& arena)
      : projected_(arena.per_row((2 + config.heads) * config.widest())),
        attended_(arena.per_row(config.heads * config.widest())) {}

  std::unique_ptr<AttentionBlock> make_block(int /*layer*/, const Loader& weights,
                                             std::span<KvCache* const> caches) override {
    return std::make_unique<Block>(projected_, attended_, weights, *caches[0]);
  }
  void prepare(Device& /*device*/, const PaddedBatch& /*batch*/) override {}

 private:
  Tensor projected_;
  Tensor attended_;
};

class Kind final : public AttentionKind {
 public:
  explicit Kind(const Config& config) : config_(config) {}

  std::string_view name() const override { return "toy"; }
  int heads() const override { return config_.heads; }
  std::vector<std::string_view> needs() const override {
    return std::vector(config_.needs_sampling ? 1 : 0, optional_operation::kSample);
  }

  void add_weights(const WeightScope& scope, int layer) const override {
    const int width = Config::width(layer);
    scope.add_input("input", Role::kAttention,
                    {{"kv", 2 * width, config_.hidden},
                     {"q", heads() * width, config_.hidden, ShardAxis::kHeads}});
    scope.add("output", Role::kAttention, {{"o", config_.hidden, heads() * width}},
              ShardAxis::kHeads);
  }
  std::vector<RecordSpec> caches(int layer, CacheFormat format) const override {
    const int width = Config::width(layer);
    RecordSpec record{RecordSpec::Kind::kKeyValue, format, 1, width, width};
    (layer == 0 ? record.window : record.ratio) = layer == 0 ? config_.window : config_.ratio;
    return {record};
  }
  std::unique_ptr<AttentionWorkspace> make_workspace(Arena& arena) const override {
    return std::make_unique<Scratch>(config_, arena);
  }
  void raise_limits(Limits& limits) const override {
    limits.allow_input(heads(), config_.widest());
  }
  std::shared_ptr<const AttentionKind> shard(const Shard& shard) const override {
    Config own = config_;
    own.heads = shard.of_count(heads()).count;
    return std::make_shared<Kind>(own);
  }
  std::vector<AttentionCost> costs(const Workload& workload) const override {
    return {{mean_keys(workload) * heads() * config_.layers * (8 + config_.widest())}};
  }

 private:
  Config config_;
};

std::shared_ptr<const AttentionKind> read(const Fields& fields, const ModelConfig& model) {
  return std::make_shared<Kind>(Config{model.hidden_size, fields.integer("heads", 1, 8),
                                       model.layers(), fields.integer("ratio", 1, 64, 1),
                                       fields.integer("window", 0, 4096, 0),
                                       fields.flag("samples")});
}

// From here on, the tests.

constexpr int kHidden = 40;
constexpr int kHeads = 3;
constexpr int kVocab = 70;
constexpr int kMlp = 64;
constexpr int kTokens = 75;

using Vector = std::vector<double>;

// A converted folder with random weights, and the same model written out in double.
class Model {
 public:
  explicit Model(const std::string& more = "")
      : text_(R"({"model_type": "toy", "num_hidden_layers": 2, "hidden_size": 40, "heads": 3,
                  "intermediate_size": 64, "vocab_size": 70, "dtype": "float32")" +
              more + "}"),
        config_(parse_config(text_, "toy", families_)) {
    settings_.families = families_;
    write_converted(folder_.path(), plan(), source_, {{"config.json", text_}}, 1, {});
    for (int i = 0; i < kTokens; ++i) tokens_.push_back(i * i % kVocab);
  }

  ModelInfo describe() const {
    const ModelFiles files(folder_.path(), settings_, ModelFiles::Need::kConfig);
    const auto device = make_backend(settings_);
    return report(plan_load(files, settings_, *device), files, settings_, *device);
  }

  // Of the token that follows the prompt, which takes several steps.
  Vector engine_logprobs() const {
    ModelRunner runner(folder_.path(), settings_, {});
    EngineCore core(runner);
    Request request;
    request.prompt = tokens_;
    request.logprobs = kVocab;
    core.submit(request);
    std::vector<Event> events;
    while (events.empty()) events = core.step();
    Vector all(kVocab);
    for (const auto [token, logprob] : events[0].logprobs->best) all[token] = logprob;
    return all;
  }

  // Only that rank's columns are filled in.
  std::vector<float> shard_logits(const Shard& shard, Communicator& communicator) const {
    RandomSource source = source_;
    const WeightStore weights(shard_weights(plan(), config_, shard), source);
    const auto device = make_backend(settings_);
    Decoder decoder(shard_config(config_, shard), weights, {*device, &communicator},
                    CacheFormat::kF32, {kTokens, 2});
    const std::vector<PageId> pages = {1, 0};
    Batch batch;
    batch.append(tokens_, 0, pages);
    batch.output_rows = {kTokens - 1};
    decoder.prepare(batch);
    return download(*device, decoder.logits(decoder.forward()));
  }

  Vector expected_logits() const {
    std::vector<Vector> stream;
    stream.reserve(kTokens);
    const std::vector<float> table = tensor("model.embed_tokens.weight", kVocab, kHidden);
    for (const int64_t token : tokens_)
      stream.emplace_back(&table[token * kHidden], &table[token * kHidden] + kHidden);
    for (int layer = 0; layer < 2; ++layer) {
      const std::string prefix = "model.layers." + std::to_string(layer);
      std::vector<Vector> records;
      for (Vector& x : stream) {
        add(attend(prefix + ".self_attn.", Config::width(layer), normed(x), records), x);
        Vector hidden = product(prefix + ".mlp.up_proj.weight", kMlp, normed(x));
        const Vector gate = product(prefix + ".mlp.gate_proj.weight", kMlp, normed(x));
        for (int i = 0; i < kMlp; ++i) hidden[i] *= gate[i] / (1 + std::exp(-gate[i]));
        add(product(prefix + ".mlp.down_proj.weight", kHidden, hidden), x);
      }
    }
    return product("lm_head.weight", kVocab, normed(stream.back()));
  }

 private:
  static Settings small() {
    Options options;
    options.threads = 1;
    options.prefill_chunk = 32;
    options.max_context = 1024;
    options.max_sequences = 2;
    return Settings(options);
  }

  WeightPlan plan() const { return plan_weights(weight_table(config_), source_, {}); }

  std::vector<float> tensor(const std::string& name, int rows, int columns) const {
    std::vector<float> values(int64_t{rows} * columns);
    const Role role = name.find("embed") != std::string::npos ? Role::kEmbedding : Role::kMlp;
    ReadBuffer buffer;
    source_.open({name, rows, columns}, role)->read(buffer, 0, rows, values.data(), nullptr);
    return values;
  }

  Vector product(const std::string& name, int rows, const Vector& x) const {
    const std::vector<float> weights = tensor(name, rows, static_cast<int>(x.size()));
    Vector y(rows);
    for (size_t r = 0; r < y.size(); ++r)
      y[r] = std::inner_product(x.begin(), x.end(), &weights[r * x.size()], 0.0);
    return y;
  }

  static Vector normed(Vector x) {
    const double mean_square = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / kHidden;
    for (double& value : x) value /= std::sqrt(mean_square + 1e-6);
    return x;
  }

  static void add(const Vector& term, Vector& sum) {
    std::ranges::transform(term, sum, sum.begin(), std::plus());
  }

  Vector attend(const std::string& prefix, int width, const Vector& x,
                std::vector<Vector>& records) const {
    records.push_back(product(prefix + "kv", 2 * width, x));
    const Vector queries = product(prefix + "q", kHeads * width, x);
    Vector attended(queries.size());
    for (int first = 0; first < kHeads * width; first += width) {
      double total = 0;
      for (const Vector& record : records) {
        const double weight =
            std::exp(std::inner_product(&record[0], &record[width], &queries[first], 0.0));
        total += weight;
        for (int i = 0; i < width; ++i) attended[first + i] += weight * record[width + i];
      }
      for (int i = 0; i < width; ++i) attended[first + i] /= total;
    }
    return product(prefix + "o", kHidden, attended);
  }

  std::vector<Family> families_ = {
      {"toy", read, nullptr, {R"({"max_position_embeddings": 4096})"}}};
  std::string text_;
  ModelConfig config_;
  mutable RandomSource source_{config_.storage, config_.layers()};
  Settings settings_ = small();
  TemporaryFolder folder_;
  std::vector<Token> tokens_;
};

// For two ranks that are threads.
class Pair final : public Communicator {
 public:
  void all_reduce(Tensor x) override {
    const std::span values(x.data, x.rows * x.row_stride);
    const int turn = arrivals_++ % 2;
    terms_[turn].assign(values.begin(), values.end());
    both_.arrive_and_wait();
    std::ranges::transform(terms_[0], terms_[1], values.begin(), std::plus());
    both_.arrive_and_wait();
  }

 private:
  std::atomic<int> arrivals_ = 0;
  std::array<std::vector<float>, 2> terms_;
  std::barrier<> both_{2};
};

TEST(AttentionKind, ANewOneIsConvertedPlannedLoadedAndScheduled) {
  const Model model;
  const ModelInfo info = model.describe();
  EXPECT_EQ(info.architecture.attention, "toy");
  EXPECT_EQ(info.architecture.heads, kHeads);

  const Vector logits = model.expected_logits();
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  const Vector logprobs = model.engine_logprobs();
  for (int token = 0; token < kVocab; ++token)
    EXPECT_NEAR(logprobs[token], logits[token] - std::log(total), 1e-4);
}

TEST(AttentionKind, ANewOneIsSharded) {
  const Model model;
  const Vector expected = model.expected_logits();
  Pair pair;
  const auto check_rank = [&](int rank) {
    const Shard shard{rank, 2};
    const std::vector<float> logits = model.shard_logits(shard, pair);
    const Range held = shard.of_width(kVocab);
    for (int token = held.first; token < held.end(); ++token)
      EXPECT_NEAR(logits[token], expected[token], 1e-4);
  };
  auto second = std::async(std::launch::async, check_rank, 1);
  check_rank(0);
  second.get();
}

TEST(AttentionKind, EachLayersCacheIsCountedWithItsRatioAndWindow) {
  const auto device = make_backend(Settings());
  const auto bytes = [&](int width) {
    return device->record_bytes({RecordSpec::Kind::kKeyValue, CacheFormat::kF32, 1, width, width});
  };
  const MemoryPlan plain = Model().describe().memory;
  EXPECT_EQ(plain.cache_per_token, bytes(8) + bytes(16));
  EXPECT_EQ(plain.cache, 1024 * plain.cache_per_token);

  const Model model(R"(, "ratio": 4, "window": 128)");
  const MemoryPlan memory = model.describe().memory;
  EXPECT_EQ(memory.cache_per_token, bytes(16) / 4);
  // Each of two sequences may hold two pages of window, and two more that it writes.
  EXPECT_EQ(memory.cache, bytes(8) * 2 * 4 * kPageTokens + bytes(16) * 1024 / 4);
}

TEST(AttentionKind, OneThatNeedsAnOperationThatTheDeviceLacksIsRefused) {
  const Model model(R"(, "samples": true)");
  EXPECT_TRUE(fails_with("device cpu has no operation 'sample', which a toy model needs",
                         [&] { model.describe(); }));
}

}  // namespace
}  // namespace abyssal::toy
