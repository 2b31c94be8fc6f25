// Experts in RAM: the plan, and what the stand-in records of hot and of streamed ones.
#include "check/suite.h"
#include "core/system.h"
#include "machine.h"
#include "tiny_engine.h"

namespace abyssal {
namespace {

using stand_in::Entry;

class Offload : public testing::Test {
 protected:
  static constexpr int kExperts = 8;
  static constexpr int64_t kExpertBytes = 4L * (2 * 48 * 96 + 80 * 64);  // With their padding.

  ~Offload() override {
    stand_in::card = {};
    stand_in::record.reset();
  }

  static Options in_ram(int64_t hot_experts, int stream_rows) {
    Options options = serving(4, 64);
    options.device = "cuda";
    options.experts = "cpu";
    options.draft_tokens = 0;
    options.prefix_cache = false;
    options.hot_experts = hot_experts * kExpertBytes;
    options.stream_rows = stream_rows;
    return options;
  }

  double distance_from_cpu(Engine& engine, const std::vector<Token>& tokens) const {
    return check::distance({model_.load(serving(4, 64)).logits(tokens), kTinyVocab},
                           {engine.logits(tokens), kTinyVocab});
  }

  TinyCheckpoint model_;
};

// Its 8 layers of experts take 297 MiB each.
ModelInfo lite_on(int64_t gpu_mebibytes, Options options = {}) {
  stand_in::card.memory = gpu_mebibytes << 20;
  options.weights = "q4";
  options.device = "cuda";
  return describe(Shape{"deepseek-v2-lite", 9}, options);
}

TEST_F(Offload, SpareMemoryGoesToHotExpertsOfAllLayers) {
  const ModelInfo whole = lite_on(8192);
  EXPECT_EQ(whole.cpu_expert_layers, 0);
  EXPECT_EQ(whole.memory.hot_experts, 0);
  EXPECT_FALSE(whole.streams_experts);

  const ModelInfo info = lite_on(3072);
  EXPECT_EQ(info.cpu_expert_layers, 8);
  EXPECT_EQ(info.memory.weights + info.memory.host_weights, whole.memory.weights);
  EXPECT_GE(info.max_context, 32768);
  EXPECT_GT(info.memory.hot_experts, 900 << 20);
  EXPECT_LE(info.memory.total, info.memory.available);
  EXPECT_GE(info.memory.total, info.memory.available * 9 / 10);
  EXPECT_TRUE(info.streams_experts);
  EXPECT_EQ(info.step_tokens, 4096);
}

TEST_F(Offload, WholeLayersStayOnTheGpuWhereRamIsShortOrThatIsAskedFor) {
  Options options;
  options.memory = resident_memory() + (5L << 29);
  const ModelInfo short_of_ram = lite_on(3072, options);
  EXPECT_TRUE(short_of_ram.fits);
  EXPECT_LT(short_of_ram.cpu_expert_layers, 8);

  options = {};
  options.hot_experts = 0;
  const ModelInfo none = lite_on(3072, options);
  EXPECT_EQ(none.memory.hot_experts, 0);
  EXPECT_LT(none.cpu_expert_layers, short_of_ram.cpu_expert_layers);
  options.hot_experts = 300 << 20;
  const ModelInfo some = lite_on(3072, options);
  EXPECT_EQ(some.memory.hot_experts, 300 << 20);
  EXPECT_EQ(some.cpu_expert_layers, none.cpu_expert_layers + 1);
}

TEST_F(Offload, AModelThatNearlyFitsKeepsItsOtherLayersOnTheGpu) {
  int64_t mebibytes = 4608;
  while (lite_on(mebibytes).cpu_expert_layers == 0) mebibytes -= 32;
  EXPECT_EQ(lite_on(mebibytes).cpu_expert_layers, 1);
  EXPECT_TRUE(lite_on(mebibytes).streams_experts);
  EXPECT_EQ(lite_on(mebibytes - 320).cpu_expert_layers, 8);
}

TEST_F(Offload, StreamingGivesWayBeforeAModelIsRefused) {
  Options never;
  never.stream_rows = 0;
  int without = 0;
  for (int64_t mebibytes = 850; mebibytes < 1600; mebibytes += 50) {
    const ModelInfo plain = lite_on(mebibytes, never);
    const ModelInfo info = lite_on(mebibytes);
    EXPECT_FALSE(plain.streams_experts);
    EXPECT_EQ(info.fits, plain.fits) << mebibytes;
    EXPECT_GE(info.max_context, std::min(32768, plain.max_context / 4 * 3)) << mebibytes;
    without += info.fits && !info.streams_experts ? 1 : 0;
  }
  EXPECT_GT(without, 0);
}

TEST_F(Offload, AChunkCopiesEachBusyExpertOnceWhileTheGpuAndTheCpuCompute) {
  Engine engine = model_.load(in_ram(0, 16));
  const std::vector<Token> tokens = random_tokens(64, 1);
  for (int chunk = 0; chunk < 2; ++chunk) {
    const ExpertShares before = engine.expert_shares();
    stand_in::record.emplace();
    EXPECT_LT(distance_from_cpu(engine, tokens), 1e-5);
    const std::vector<Entry> record = *std::exchange(stand_in::record, {});
    const ExpertShares after = engine.expert_shares();
    const int64_t streamed = after.streamed_choices - before.streamed_choices;
    const int64_t left = after.cpu_choices - before.cpu_choices;
    EXPECT_GT(std::min(streamed, left), 0);
    EXPECT_EQ(streamed + left, 2 * 64 * 2);

    // The link's stream is the one that runs nothing.
    std::set<const void*> computing;
    for (const Entry& entry : record) {
      if (entry.kind != Entry::Kind::kCopy) computing.insert(entry.stream);
    }
    std::map<const std::byte*, const Entry*> sent;
    int64_t bytes = 0;
    for (const Entry& entry : record) {
      if (computing.contains(entry.stream)) continue;
      EXPECT_TRUE(sent.emplace(entry.from, &entry).second);
      bytes += entry.bytes;
    }
    EXPECT_EQ(bytes, after.streamed_bytes - before.streamed_bytes);
    EXPECT_EQ(bytes % kExpertBytes, 0);
    EXPECT_GE(streamed, 16 * bytes / kExpertBytes);

    const std::byte* end = nullptr;
    for (const auto& [from, copy] : sent) {
      EXPECT_GE(from, std::exchange(end, from + copy->bytes)) << "a byte is copied twice";
      const auto overlapping = [&, copy = copy](Entry::Kind kind) {
        return std::ranges::count_if(record, [&](const Entry& entry) {
          return entry.kind == kind && entry.may_overlap(*copy);
        });
      };
      // A wave's round has four launches, and the shared expert three.
      EXPECT_GE(overlapping(Entry::Kind::kKernel), 3);
      EXPECT_EQ(overlapping(Entry::Kind::kCall), 1);
    }
  }
}

// Attention takes it in two parts, and so do the hot experts and the layer that is on the GPU.
TEST_F(Offload, ALongBatchIsOneChunk) {
  constexpr int64_t kWideBytes = 4L * (2 * 96 * 96 + 80 * 96);
  const TinyCheckpoint model(R"({"num_attention_heads": 1, "index_n_heads": 1, "index_topk": 8,
      "n_routed_experts": 32, "moe_intermediate_size": 96})");
  Options options = serving(10, 1);
  options.prefill_chunk = {};
  options.draft_tokens = 0;
  const std::vector<Token> tokens = random_tokens(560, 1);
  const std::vector<float> expected = model.load(options).logits(tokens);

  options.device = "cuda";
  options.hot_experts = 2 * kWideBytes;
  options.stream_rows = 1;
  const MemoryPlan all = describe(model.path(), options).memory;
  stand_in::card.memory -= (all.available - all.total) * 128 / 127;  // None of the spare tenth.
  Engine engine = model.load(options);
  ASSERT_EQ(engine.info().cpu_expert_layers, 1);
  EXPECT_LT(check::distance({expected, kTinyVocab}, {engine.logits(tokens), kTinyVocab}), 1e-5);
  const ExpertShares shares = engine.expert_shares();
  EXPECT_GT(shares.hot_choices, 0);
  EXPECT_EQ(shares.hot_choices + shares.streamed_choices, 560 * 2);
  EXPECT_LE(shares.streamed_bytes, 30 * kWideBytes);
  EXPECT_GT(shares.streamed_bytes, 20 * kWideBytes);
}

TEST_F(Offload, NoBitDependsOnPinningOrOnWhenCopiesRun) {
  const std::vector<Request> requests = {request_for(random_tokens(40, 1), 14, 1),
                                         request_for(random_tokens(2, 2), 14, 2)};
  const std::vector<Completion> on_cpu = model_.load(serving(4, 64)).generate(requests);
  std::optional<std::vector<Completion>> first;
  for (const auto& [pins, at_once] :
       {std::pair(true, false), {true, true}, {false, true}, {false, false}}) {
    stand_in::card = {.pins_in_place = pins, .copies_at_once = at_once};
    Engine engine = model_.load(in_ram(3, 2));
    const std::vector<Completion> own = engine.generate(requests);
    if (!first) first = own;
    for (size_t i = 0; i < own.size(); ++i) {
      EXPECT_TRUE(agree(on_cpu[i], own[i], 1e-4));
      EXPECT_TRUE(agree((*first)[i], own[i]));
    }
    const ExpertShares shares = engine.expert_shares();
    EXPECT_EQ(shares.pinned_bytes, pins ? 2 * kExpertBytes * kExperts : 0);
    EXPECT_GT(std::min({shares.hot_choices, shares.streamed_choices, shares.cpu_choices,
                        shares.swapped_bytes}),
              0);
  }
}

// Nothing reads their logits, so each is still under way when the next begins.
TEST_F(Offload, APromptsEarlyChunksCountForTheNext) {
  const Request request = request_for(random_tokens(50, 1), 2);
  Options options = in_ram(3, 0);
  options.prefill_chunk = 10;
  Engine engine = model_.load(options);
  engine.submit(request);
  Transcript transcript;
  for (int step = 0; step < 3; ++step) transcript.step(engine);
  EXPECT_GT(engine.expert_shares().swapped_bytes, 0);
  transcript.finish(engine);
  EXPECT_TRUE(
      agree(model_.load(serving(4, 64)).generate({request})[0], transcript.completions[0], 1e-4));
}

TEST_F(Offload, OneGraphServesWhileTheHotExpertsChange) {
  // The same token keeps choosing much the same experts, which at first are not hot.
  Request request = request_for({7}, 40);
  request.sampling.logit_bias = {{7, 100}};
  const Completion expected = model_.load(serving(4, 64)).generate({request})[0];
  Engine engine = model_.load(in_ram(4, 0));
  stand_in::counts = {};
  engine.submit(request);
  Transcript transcript;
  for (int step = 0; step < 30; ++step) transcript.step(engine);
  const ExpertShares warm = engine.expert_shares();
  transcript.finish(engine);
  EXPECT_TRUE(agree(expected, transcript.completions[0], 1e-4));
  EXPECT_EQ(stand_in::counts.captures, 1);
  EXPECT_EQ(stand_in::counts.replays, 39);
  EXPECT_GT(warm.swapped_bytes, 0);
  EXPECT_GT(warm.cpu_choices, 0);
  EXPECT_EQ(engine.expert_shares().hot_choices - warm.hot_choices, 10 * 2 * 2);
}

// The card is still sound, so the engine goes on.
TEST_F(Offload, ALaunchThatFailsBesideTheCpusExpertsLosesOnlyItsStep) {
  Engine engine = model_.load(in_ram(3, 3));
  const std::vector<Token> tokens = random_tokens(9, 1);
  stand_in::record.emplace();
  engine.logits(tokens);
  const std::vector<Entry> record = *std::exchange(stand_in::record, {});
  const auto call = std::ranges::find(record, Entry::Kind::kCall, &Entry::kind);
  stand_in::card.refused_launch =
      stand_in::counts.launches +
      std::ranges::count(record.begin(), call, Entry::Kind::kKernel, &Entry::kind);

  const int64_t before = engine.expert_shares().cpu_choices;
  EXPECT_TRUE(fails_with("out of memory", [&] { engine.logits(tokens); }));
  EXPECT_GT(engine.expert_shares().cpu_choices, before) << "the CPU's turn outlives the step";
  EXPECT_LT(distance_from_cpu(engine, tokens), 1e-5);
}

TEST_F(Offload, RatesAreMeasuredUnlessAThresholdIsGiven) {
  Options options = in_ram(0, 0);
  options.stream_rows = {};
  Engine engine = model_.load(options);
  EXPECT_TRUE(engine.info().streams_experts);
  EXPECT_GT(engine.expert_shares().link_bytes_per_second, 0);
  EXPECT_LT(distance_from_cpu(engine, random_tokens(64, 1)), 1e-5);
}

TEST_F(Offload, OptionsAreChecked) {
  const auto refuses = [&](const char* message, const Options& options) {
    return fails_with(message, [&] { describe(model_.path(), options); });
  };
  Options options = in_ram(0, -1);
  EXPECT_TRUE(refuses("stream_rows must be from 0", options));
  options.stream_rows = 32;
  options.hot_experts = 8;
  EXPECT_TRUE(refuses("such as 8GiB", options));
  options.device = "cpu";
  EXPECT_TRUE(refuses("hot_experts needs device=cuda", options));
  options.hot_experts = {};
  EXPECT_TRUE(refuses("stream_rows needs device=cuda", options));
}

}  // namespace
}  // namespace abyssal
