#include <sys/wait.h>

#include "checkpoint/storage.h"
#include "engine/engine_core.h"
#include "faulty_disk.h"
#include "tiny_engine.h"

namespace abyssal {
namespace {

constexpr const char* kManyExperts = R"({"n_routed_experts": 40, "num_experts_per_tok": 3})";

// An engine with room for that share of its experts. Without one, they are all resident.
class DiskEngine {
 public:
  DiskEngine(const TinyCheckpoint& model, const Options& options, std::optional<double> share)
      : runner_(model.path(), settings_for(model, options, share), {}), core_(runner_) {}

  const ModelRunner& runner() const { return runner_; }
  ExpertReads reads() const { return runner_.expert_reads(); }
  EngineCore& core() { return core_; }

  // Throws if a step does.
  std::vector<Completion> generate(const std::vector<Request>& requests) {
    const RequestId first = core_.next_id();
    for (const Request& request : requests) core_.submit(request);
    std::vector<Completion> completions(requests.size());
    while (!core_.idle()) {
      for (const Event& event : core_.step()) {
        Completion& completion = completions.at(event.request - first);
        completion.token_ids.push_back(event.token.value());
        completion.logprobs.push_back(event.logprobs.value());
        std::ranges::copy(event.prompt_logprobs, std::back_inserter(completion.prompt_logprobs));
      }
    }
    return completions;
  }

 private:
  static Settings settings_for(const TinyCheckpoint& model, const Options& options,
                               std::optional<double> share) {
    Settings settings(options);
    const int64_t weights = describe(model.path(), options).memory.weights;
    if (share) settings.expert_cache = static_cast<int64_t>(*share * static_cast<double>(weights));
    return settings;
  }

  ModelRunner runner_;
  EngineCore core_;
};

Options with_short_chunks(int threads = 1) {
  Options options = serving(24, 32);
  options.weights = "auto";
  options.max_sequences = 3;
  options.threads = threads;
  return options;
}

// Long steps, a prompt that is scored, drafts, and decode rows beside a prompt.
std::vector<Request> ragged_requests(int long_prompt) {
  std::vector<Request> requests = {request_for(random_tokens(long_prompt, 1), 6),
                                   request_for(random_tokens(5, 2), 12),
                                   request_for(random_tokens(70, 3), 3)};
  requests[2].prompt_logprobs = kTinyVocab;
  return requests;
}

void expect_same_bits(const TinyCheckpoint& model, const Options& options, int long_prompt = 300) {
  const std::vector<Completion> expected =
      DiskEngine(model, options, {}).generate(ragged_requests(long_prompt));
  for (const double share : {0.0, 0.3, 1.0}) {
    DiskEngine engine(model, options, share);
    const std::vector<Completion> actual = engine.generate(ragged_requests(long_prompt));
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_TRUE(agree(expected[i], actual[i])) << share;
    EXPECT_EQ(engine.runner().info().step_tokens, 8 * *options.prefill_chunk);
    EXPECT_GT(engine.reads().guessed, 0);
  }
}

TEST(DiskExperts, GiveTheBitsOfResidentOnesWithSelectionsThatLayersShare) {
  expect_same_bits(TinyCheckpoint(kManyExperts, WeightFormat::kQ4), with_short_chunks(3));
}

TEST(DiskExperts, GiveTheBitsOfResidentOnesInV4) {
  const TinyCheckpoint model(with_changes(kTinyV4Changes, kManyExperts), WeightFormat::kFp8);
  expect_same_bits(model, with_short_chunks(2));
}

TEST(DiskExpertsAlone, GiveTheBitsOfResidentOnesWhenAStepCrossesSlidingPages) {
  Options options = with_short_chunks();
  options.prefill_chunk = 128;
  expect_same_bits(TinyCheckpoint(kTinyV4Changes), options, 900);
}

TEST(DiskExpertsAlone, GiveTheBitsOfResidentOnesWithChunksOfAFewRows) {
  Options options = with_short_chunks();
  options.prefill_chunk = 4;
  options.max_sequences = 1;
  expect_same_bits(TinyCheckpoint(R"({"hidden_size": 1024})"), options, 40);
}

TEST(DiskExpertsAlone, GiveTheBitsOfResidentOnesOnTheReference) {
  Options options = with_short_chunks();
  options.isa = "scalar";
  expect_same_bits(TinyCheckpoint(kManyExperts), options);
}

TEST(DiskExpertsAlone, ThatEveryRowChoosesTakeSeveralRounds) {
  expect_same_bits(TinyCheckpoint(R"({"num_experts_per_tok": 4})"), with_short_chunks());
}

TEST(DiskExpertsAlone, AreReadOnceForAllChunksOfAStep) {
  Options options = with_short_chunks();
  options.draft_tokens = 0;
  DiskEngine engine(TinyCheckpoint(kManyExperts), options, 0.0);
  engine.generate({request_for(random_tokens(256, 1), 1)});
  const ExpertReads reads = engine.reads();
  EXPECT_GT(reads.misses, 40);
  EXPECT_LE(reads.misses, 2 * 40);
  EXPECT_LE(reads.missed_bytes, engine.runner().info().memory.disk_weights);
  EXPECT_GE(reads.bytes, reads.missed_bytes);
}

TEST(DiskExperts, AReadErrorFailsItsStepAndNoLaterOne) {
  const TinyCheckpoint model(kManyExperts);
  const Request request = request_for(random_tokens(70, 1), 4);
  Options options = with_short_chunks(2);
  options.prefix_cache = false;
  const Completion expected = DiskEngine(model, options, {}).generate({request})[0];
  DiskEngine engine(model, options, 0.2);
  for (const int sound_reads : {0, 7, 50, 130}) {
    {
      const FaultyDisk disk(FaultyDisk::Fault::kReadError, sound_reads);
      EXPECT_TRUE(
          fails_with("model.abyssal': Input/output error", [&] { engine.generate({request}); }));
    }
    const std::vector<Event> events = engine.core().step();
    ASSERT_EQ(events.size(), 1);
    EXPECT_EQ(events[0].finish_reason, FinishReason::kError);
    EXPECT_EQ(engine.runner().failure(), "");
    EXPECT_TRUE(agree(expected, engine.generate({request})[0]));
  }
}

TEST(DiskExpertsAlone, NeedNoDirectReads) {
  const TinyCheckpoint model(kManyExperts);
  const Request request = request_for(random_tokens(20, 1), 4);
  const FaultyDisk disk(FaultyDisk::Fault::kNoDirectReads);
  EXPECT_TRUE(agree(DiskEngine(model, with_short_chunks(), {}).generate({request})[0],
                    DiskEngine(model, with_short_chunks(), 0.2).generate({request})[0]));
}

TEST(DiskExpertsAlone, ATruncatedFileIsALastingFailure) {
  const TinyCheckpoint model(kManyExperts);
  DiskEngine engine(model, with_short_chunks(), 0.2);
  resize_file(model.path() / kConvertedFile, 4096);
  EXPECT_TRUE(fails_with("model.abyssal' was truncated",
                         [&] { engine.generate({request_for(random_tokens(20, 1), 4)}); }));
  EXPECT_NE(engine.runner().failure().find("model.abyssal' was truncated"), std::string::npos);
}

TEST(DiskExpertsAlone, AForkedChildReadsWithThreadsOfItsOwn) {
  const TinyCheckpoint model(kManyExperts);
  Options options = with_short_chunks();
  options.prefix_cache = false;
  auto engine = std::make_unique<DiskEngine>(model, options, 0.2);
  const Request request = request_for(random_tokens(20, 1), 4);
  const Completion expected = engine->generate({request})[0];
  const pid_t child = fork();
  if (child == 0) {
    const bool agrees = agree(expected, engine->generate({request})[0]);
    engine.reset();
    _exit(agrees ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace abyssal
