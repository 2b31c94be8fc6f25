// What only the stand-in can show: other cards, and counts of launches and bytes.
#include "backend/cuda/gpu.h"
#include "backend/cuda/nccl_communicator.h"
#include "check/cases.h"
#include "check/scene.h"
#include "core/error.h"
#include "machine.h"
#include "tensor_cores.h"
#include "tiny_engine.h"

namespace abyssal {
namespace {

using stand_in::card;
using stand_in::counts;

class Cards : public testing::Test {
 protected:
  ~Cards() override {
    card = {};
    stand_in::damaged = false;
  }

  static Options on_gpu(const char* device = "cuda") {
    Options options = serving(4, 64);
    options.device = device;
    return options;
  }
};

TEST_F(Cards, KernelsFitAnRtxCardsSharedMemory) {
  card = {.capability = 86, .processors = 23, .shared_per_block = 99 << 10};
  const auto backend = cuda::make_backend(0);
  EXPECT_EQ(check::fails_quick_cases(*backend), std::nullopt);
  // The largest buffers: a q8 cache at MLA's width, and 32 rows of BF16 inputs.
  const std::vector<check::Operation> all = check::operations();
  for (const auto& [name, index] : {std::pair("attend q8 in integers", 1), {"linear bf16", 139}}) {
    const check::Operation& operation = *std::ranges::find(all, name, &check::Operation::name);
    EXPECT_NO_THROW(operation.cases.at(index)(*backend)) << name;
  }
}

TEST_F(Cards, TheIndexerReadsEachKeyOnceAndClustersTakeFourQueries) {
  constexpr int kKeys = 700;
  for (const int capability : {89, 90}) {
    card.capability = capability;
    const auto backend = cuda::make_backend(0);
    check::reserve(*backend);
    for (int next_n = 1; next_n <= kMaxDecodeRows; ++next_n) {
      check::Operands make(*backend);
      const check::Scene scene(*backend, {RecordSpec::Kind::kIndexKey, CacheFormat::kFp8, 1, 128},
                               {{kKeys - next_n, next_n}}, [&](KvCache& cache, int rows, bool) {
                                 backend->write_index_keys(cache, make.random(rows, 1, 128));
                               });
      counts = {};
      backend->select(scene.cache(), {0, 1}, make.random(next_n, 64, 128),
                      make.random(next_n, 1, 64), make.indices(next_n, std::vector(next_n, 0)));
      backend->synchronize();
      EXPECT_EQ(counts.bytes_fetched, kKeys * 132) << next_n;
      EXPECT_EQ(counts.cluster_launches, capability == 90 && next_n == 4 ? 1 : 0) << next_n;
    }
  }
}

TEST_F(Cards, ADecodeStepIsOneGraphAndBringsBackOneToken) {
  const TinyCheckpoint model;
  for (const char* experts : {"gpu", "cpu"}) {
    Options options = on_gpu();
    options.experts = experts;
    options.draft_tokens = 0;
    Engine engine = model.load(options);
    Request request;
    request.prompt = {1, 2, 3};
    engine.submit(request);
    for (int i = 0; i < 2; ++i) engine.step();
    counts = {};
    ASSERT_TRUE(engine.step().at(0).token);
    EXPECT_EQ(counts.replays, 1);
    EXPECT_EQ(counts.launches, 3);  // The output head's two, and the sampler.
    EXPECT_EQ(counts.bytes_to_host, sizeof(Token));
  }
}

// Wide enough for the router's columns to be split, and deep enough for attention's keys to be.
// Run operation by operation, these layers would take 26 and 36.
TEST_F(Cards, ADecodeStepOfV3TakesSeventeenLaunchesForALayer) {
  const auto launches_for = [](int dense, int with_experts) {
    const TinyCheckpoint model(
        concat(R"({"model_type": "deepseek_v3", "hidden_size": 2048, "num_hidden_layers": )",
               dense + with_experts, R"(, "first_k_dense_replace": )", dense, "}"),
        WeightFormat::kQ4);
    Options options;
    options.device = "cuda";
    options.graphs = false;
    options.draft_tokens = 0;
    options.max_context = 1024;
    Benchmark benchmark(model.path(), options);
    const auto after = [&](int steps) {
      counts = {};
      benchmark.tokens_per_second({Phase::kDecode, steps, 40, 2});
      return counts.launches;
    };
    return after(2) - after(1);
  };
  const int64_t least = launches_for(1, 1);
  EXPECT_EQ(launches_for(2, 1) - least, 15);
  EXPECT_EQ(launches_for(1, 2) - least, 17);
  EXPECT_EQ(least, 15 + 17 + 7);  // The embedding, attention's plan, and the way to the logits.
}

TEST_F(Cards, OnlyTheExactModeGetsACacheThatTheTensorCoresCannotRead) {
  const TinyCheckpoint model;
  Options options;
  options.device = "cuda";
  for (const std::string weights : {"auto", "f32"}) {
    options.weights = weights;
    EXPECT_EQ(describe(model.path(), options).cache, weights == "f32" ? "f32" : "bf16");
  }
}

TEST_F(Cards, ExpertsLeaveNoGaps) {
  const auto backend = cuda::make_backend(0);
  const MatrixLayout layout{WeightFormat::kFp8, 1, 2048, 7168};
  const Mapping zeros(layout.bytes());
  const int64_t before = backend->own_memory().value();
  std::vector<std::unique_ptr<Matrix>> experts(34);
  for (auto& expert : experts) expert = backend->load({layout, zeros.data()});
  EXPECT_LE(before - backend->own_memory().value(), std::ssize(experts) * layout.bytes());
}

TEST_F(Cards, StepsGoOnWithoutRoomForGraphsAndStartNoOtherGpu) {
  const TinyCheckpoint model;
  const Request request = request_for(random_tokens(3, 1), 4);
  const Completion expected = model.load(on_gpu()).generate({request})[0];
  card.count = 3;
  card.has_room_for_graphs = false;
  counts = {};
  testing::internal::CaptureStderr();
  EXPECT_TRUE(agree(expected, model.load(on_gpu("cuda:2")).generate({request})[0]));
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "abyssal: CUDA could not instantiate a graph: out of memory, so decode goes on without "
            "graphs\n");
  EXPECT_EQ(counts.captures, 1);
  EXPECT_EQ(counts.replays, 0);
  EXPECT_EQ(counts.devices_started, 1 << 2);
}

class LoneJob final : public ProcessGroup {
 public:
  const Seat& seat() const override { return seat_; }
  std::optional<std::string> failure() const override { return {}; }
  void suspect() override {}
  bool leave(const std::string& /*complaint*/) override { return true; }
  void broadcast(std::vector<int32_t>& /*message*/) override {}
  std::vector<std::string> exchange(const std::string& text) override {
    return {text, others_text};
  }
  std::unique_ptr<Communicator> host_communicator(ThreadPool& /*pool*/) override { return {}; }
  void abandon(const std::string& /*complaint*/) override {}
  void await(const std::function<Poll()>& poll) override {
    for (Poll state = poll(); state != Poll::kDone; state = poll())
      advances += state == Poll::kAdvanced ? 1 : 0;
  }

  int advances = 0;
  std::string others_text;

 private:
  Seat seat_;
};

TEST_F(Cards, LayersThatFinishCountAsProgressInAGraphToo) {
  const cuda::Card device(0);
  const cuda::Stream stream(device);
  const cuda::Memory values = cuda::allocate_on(device, sizeof(float));
  LoneJob group;
  cuda::NcclCommunicator communicator(group, stream, [] {});
  const auto four_layers = [&] {
    for (int i = 0; i < 8; ++i)
      communicator.all_reduce(Tensor::contiguous(reinterpret_cast<float*>(values.get()), 1, 1));
  };
  const auto advances_of = [&](const std::function<void()>& work) {
    group.advances = 0;
    work();
    communicator.finish();
    return group.advances;
  };
  EXPECT_EQ(advances_of(four_layers), 1);
  EXPECT_EQ(advances_of([&] { stream.zero(values.get(), sizeof(float)); }), 0);
  const std::function<void()> graph = stream.capture(four_layers);
  EXPECT_EQ(advances_of(graph), 1);
  EXPECT_EQ(advances_of(graph), 1);
}

TEST_F(Cards, NcclHasTakenItsMemoryOnceConnected) {
  const auto backend = cuda::make_backend(0);
  const Owned<float> values(*backend, 1, 8);
  LoneJob group;
  const auto communicator = backend->connect(group);
  const std::optional<int64_t> planned_with = backend->own_memory();
  communicator->all_reduce(values.view());
  communicator->finish();
  EXPECT_EQ(backend->own_memory(), planned_with);
}

TEST_F(Cards, NoRankReplaysUnlessAllDo) {
  const auto backend = cuda::make_backend(0);
  check::reserve(*backend);
  LoneJob group;
  const auto communicator = backend->connect(group);
  const std::vector<PageId> pages(1);
  Batch batch;
  batch.append(std::vector<Token>(1), 0, pages);
  backend->prepare(batch);
  const auto replays_of = [&](int key) {
    counts = {};
    for (int i = 0; i < 3; ++i) backend->run_graph(key, [] {});
    return counts.replays;
  };
  EXPECT_EQ(replays_of(0), 2);
  backend->allow_graphs(false);
  EXPECT_EQ(replays_of(0), 0);
  backend->allow_graphs(true);
  EXPECT_EQ(replays_of(0), 3);
  group.others_text = "another rank's capture failed";
  EXPECT_EQ(replays_of(1), 0);
  EXPECT_EQ(replays_of(0), 0);
}

TEST_F(Cards, RefusalsSayWhatIsMissing) {
  const TinyCheckpoint model;
  const auto load = [&](const char* device) { return [=, &model] { model.load(on_gpu(device)); }; };
  Options options = on_gpu();
  options.experts = "gpu";
  options.weights = "q4";
  options.draft_tokens = {};
  EXPECT_TRUE(fails_with("use experts=auto", [&] { Engine(Shape{"deepseek-v3", {}}, options); }));
  EXPECT_TRUE(fails_with("the GPUs are 0 to 1", load("cuda:2")));
  stand_in::damaged = true;
  EXPECT_TRUE(fails_with("self-check", load("cuda:1")));
  card.capability = 75;
  EXPECT_TRUE(fails_with("SM80", load("cuda")));
  card.count = 0;
  EXPECT_TRUE(fails_with("none is visible", load("cuda")));
}

}  // namespace
}  // namespace abyssal
