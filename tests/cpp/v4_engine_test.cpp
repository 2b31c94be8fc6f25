// DeepSeek V4's and V4.1's windows, compressors, entries and drafters, under everything that the
// engine does to them.
#include <random>
#include <set>

#include "tiny_engine.h"

namespace abyssal {
namespace {

constexpr double kExactV4 = 1e-4;

class V4 : public testing::Test {
 protected:
  explicit V4(const char* changes = "{}") : model(with_changes(kTinyV4Changes, changes)) {}

  // It neither reuses nor drafts.
  static Options plain(int chunk, const char* cache = "f32") {
    Options options = serving(64, chunk);
    options.cache = cache;
    options.prefix_cache = false;
    options.draft_tokens = 0;
    return options;
  }

  TinyCheckpoint model;
};

struct V4Kind {
  const char* name;
  const char* cache;
  const char* changes = "{}";
};

std::ostream& operator<<(std::ostream& out, const V4Kind& kind) { return out << kind.name; }

class V4Caches : public V4, public testing::WithParamInterface<V4Kind> {
 protected:
  V4Caches() : V4(GetParam().changes) {}
};

class V4Releases : public V4Caches {};

TEST_P(V4Caches, NoBitDependsOnThreadsBatchMatesOrDrafts) {
  // Each reply passes a multiple of 128, and they get there with drafts in every phase.
  std::vector<Request> requests;
  for (const int size : {117, 118, 119, 120, 245, 246, 247, 248, 375, 376})
    requests.push_back(request_for(random_tokens(size, size), 24, size));
  Options options = plain(100, GetParam().cache);
  Engine alone = model.load(options);
  options.threads = 3;
  options.draft_tokens = 3;
  Engine crowded = model.load(options);

  std::map<RequestId, int> lengths;
  for (const Request& request : requests)
    lengths[crowded.submit(request)] = static_cast<int>(request.prompt.size());
  Transcript transcript;
  std::set<int> closed_by_rejected;  // The ends of groups whose last input was a rejected draft.
  while (!crowded.idle()) {
    for (const Event& event : transcript.step(crowded)) {
      const int position = lengths[event.request]++;
      if (event.draft == 0 || event.draft_accepted) continue;
      if (requests[event.request].prompt.size() + 20 < static_cast<size_t>(position)) continue;
      for (int end = position + 1; end <= position + 4 - event.draft; ++end) {
        if (end % 4 == 0) closed_by_rejected.insert(end);
      }
    }
  }
  int accepted = 0;
  for (const auto& [id, completion] : transcript.completions) {
    EXPECT_TRUE(agree(alone.generate({requests[id]})[0], completion)) << "request " << id;
    accepted += accepted_drafts(completion);
  }
  EXPECT_GT(accepted, 0);
  for (const int end : {124, 128, 132, 256, 384})
    EXPECT_TRUE(closed_by_rejected.contains(end)) << end;
}

TEST_P(V4Caches, ARepeatGivesTheSameBits) {
  for (const int chunk : {100, 512}) {
    Options options = serving(64, chunk);
    options.cache = GetParam().cache;
    Engine engine = model.load(options);
    for (const int size : {256, 257, 600}) {
      const Request request = request_for(random_tokens(size, size), 6);
      const Completion first = engine.generate({request})[0];
      const Completion repeat = engine.generate({request})[0];
      EXPECT_EQ(repeat.cached_tokens, (size - 1) / 256 * 256);
      EXPECT_TRUE(agree(first, repeat)) << size << " tokens in chunks of " << chunk;
      EXPECT_EQ(accepted_drafts(first), accepted_drafts(repeat));
    }
  }
}

TEST_P(V4Caches, APreemptedRequestGivesTheSameBits) {
  const std::vector<Request> requests = {request_for(random_tokens(240, 1), 40),
                                         request_for(random_tokens(225, 2), 60)};
  Options options = plain(64, GetParam().cache);
  Engine alone = model.load(options);
  options.max_context = 512;
  options.draft_tokens = 2;
  Engine tight = model.load(options);
  const std::vector<Completion> together = tight.generate(requests);
  EXPECT_GT(tight.occupancy().preemptions, 0);
  for (const size_t i : {0, 1}) EXPECT_TRUE(agree(alone.generate({requests[i]})[0], together[i]));
}

INSTANTIATE_TEST_SUITE_P(Formats, V4Caches,
                         testing::Values(V4Kind{"f32", "f32"}, V4Kind{"bf16", "bf16"},
                                         V4Kind{"fp8", "fp8"}, V4Kind{"q8", "q8"},
                                         V4Kind{"dspark", "fp8", kTinyDsparkChanges},
                                         V4Kind{"v41", "bf16", kTinyV41Changes}),
                         testing::PrintToStringParamName());

INSTANTIATE_TEST_SUITE_P(Exact, V4Releases,
                         testing::Values(V4Kind{"v4", "f32"},
                                         V4Kind{"v41", "f32", kTinyV41Changes}),
                         testing::PrintToStringParamName());

TEST_P(V4Releases, RandomTrafficWithReuseAndPreemptionStaysExact) {
  constexpr size_t kRequests = 16;
  std::mt19937 generator(1);
  const auto below = [&](size_t limit) { return static_cast<int>(generator() % limit); };
  Engine engine = model.load(serving(24, 90));
  Transcript transcript;
  std::vector<Request> requests;
  while (requests.size() < kRequests || !engine.idle()) {
    if (requests.size() < kRequests && (engine.idle() || below(8) == 0)) {
      const std::vector<Token> shared = random_tokens(256 * (1 + below(3)) - 40, below(2));
      const std::vector<Token> news = random_tokens(below(40), requests.size() + 2);
      engine.submit(requests.emplace_back(request_for(joined(shared, news), 30 + below(40))));
    }
    transcript.step(engine);
  }

  Engine alone = model.load(plain(1024));
  int reused = 0;
  for (const auto& [id, completion] : transcript.completions) {
    EXPECT_TRUE(agree(alone.generate({requests[id]})[0], completion, kExactV4)) << "request " << id;
    reused += completion.cached_tokens > 0 ? 1 : 0;
  }
  EXPECT_GT(reused, 0);
  EXPECT_GT(engine.occupancy().preemptions, 0);
  EXPECT_EQ(engine.occupancy().used_pages, 0);
}

TEST_P(V4Releases, ANextTurnGoesOnFromAWindowThatTheReplyWrote) {
  const Request first = request_for(random_tokens(230, 1), 60);
  Engine warm = model.load(serving(64, 512));
  const std::vector<Token> turn = joined(first.prompt, warm.generate({first})[0].token_ids);
  const Request second = request_for(joined(turn, random_tokens(9, 2)), 10);
  const Completion completion = warm.generate({second})[0];
  EXPECT_EQ(completion.cached_tokens, 256);
  EXPECT_TRUE(agree(model.load(plain(512)).generate({second})[0], completion, kExactV4));
}

TEST_P(V4Releases, ALongSequenceGoesRoundItsFewSlidingPages) {
  const Request request = request_for(random_tokens(2000, 1), 4);
  Options few = plain(200);
  few.max_sequences = 1;
  Engine engine = model.load(few);
  Engine roomy = model.load(plain(200));
  EXPECT_LT(engine.info().memory.cache_windows, roomy.info().memory.cache_windows / 3);
  EXPECT_TRUE(agree(roomy.generate({request})[0], engine.generate({request})[0]));
  EXPECT_EQ(roomy.logits(request.prompt), engine.logits(request.prompt));
}

TEST_F(V4, MemoryGrowsOnlyByTheEntries) {
  const auto cache_bytes = [&](int context) {
    Options options = plain(512);
    options.max_context = context;
    return describe(model.path(), options).memory.cache;
  };
  // An entry is 64 floats, and its key in the indexer is padded to as many.
  constexpr int64_t kMore = 1 << 16;
  EXPECT_EQ(cache_bytes(2 * kMore) - cache_bytes(kMore), 64L * 4 * (kMore / 128 + 2 * kMore / 4));
}

TEST_P(V4Releases, ANanFailsOnlyItsOwnRequest) {
  const Request sound = request_for(random_tokens(300, 1), 5);
  const Request poisoned = request_for(joined(sound.prompt, std::vector(300, kPoison)), 3);
  Engine engine = model.load(serving(16, 200));
  Transcript transcript;
  engine.submit(poisoned);
  engine.submit(sound);
  transcript.finish(engine);
  EXPECT_EQ(transcript.completions[0].finish_reason, FinishReason::kError);
  Engine alone = model.load(plain(512));
  EXPECT_TRUE(agree(alone.generate({sound})[0], transcript.completions[1], kExactV4));
  const Request in_its_pages = request_for(random_tokens(900, 2), 5);
  EXPECT_TRUE(
      agree(alone.generate({in_its_pages})[0], engine.generate({in_its_pages})[0], kExactV4));
}

}  // namespace
}  // namespace abyssal
