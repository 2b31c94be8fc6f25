#include "tiny_engine.h"

namespace abyssal {
namespace {

// The draft layer's cache shows only in which drafts stand.
std::vector<bool> verdicts_of(Engine& engine, const Request& request) {
  std::vector<bool> verdicts;
  for (engine.submit(request); !engine.idle();) {
    for (const Event& event : engine.step()) verdicts.push_back(event.draft_accepted);
  }
  return verdicts;
}

struct Variant {
  const char* name;
  const char* changes;
};

constexpr Variant kVariants[] = {
    {"sparse", "{}"},
    {"twenty_heads", R"({"model_type": "glm4_moe_lite", "num_attention_heads": 20})"},
    {"grouped", R"({"model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 32})"},
};

class EveryCache : public testing::TestWithParam<std::tuple<int, const char*>> {
 protected:
  Engine load(int chunk) const {
    Options options = serving(12, chunk);
    options.cache = std::get<1>(GetParam());
    options.draft_tokens = drafts() ? 2 : 0;
    return model_.load(options);
  }

  static const Variant& variant() { return kVariants[std::get<0>(GetParam())]; }
  static bool drafts() { return std::string_view(variant().name) != "grouped"; }

 private:
  TinyCheckpoint model_{variant().changes};
};

// Chunks end with pages here, so a cold engine does the very same arithmetic.
TEST_P(EveryCache, ExtendsACachedPrompt) {
  const std::vector<Token> prefix = random_tokens(200, 1);
  const Request request = request_for(joined(prefix, random_tokens(70, 2)), 20);
  Engine warm = load(64);
  warm.generate({request_for(prefix, 2)});
  const Completion completion = warm.generate({request})[0];
  EXPECT_EQ(completion.cached_tokens, 192);
  EXPECT_TRUE(agree(load(64).generate({request})[0], completion));
}

TEST_P(EveryCache, SharesPagesOnlyUnderOneSalt) {
  Engine engine = load(64);
  Request request = request_for(random_tokens(200, 1), 2);
  std::vector<int> cached;
  for (const char* salt : {"a", "b", "", "a"}) {
    request.cache_salt = salt;
    cached.push_back(engine.generate({request})[0].cached_tokens);
  }
  EXPECT_EQ(cached, (std::vector{0, 0, 0, 192}));
}

TEST_P(EveryCache, APausedRequestLetsOthersRunAndThenGoesOnAlike) {
  const Request request = request_for(random_tokens(100, 1), 80);
  Engine engine = load(64);
  Transcript transcript;
  const RequestId id = engine.submit(request);
  for (int step = 0; step < 10; ++step) transcript.step(engine);
  engine.pause(id, true);
  EXPECT_TRUE(engine.idle());
  EXPECT_GT(engine.occupancy().used_pages, 0);
  engine.resume(id);
  transcript.step(engine);
  engine.pause(id);
  EXPECT_EQ(engine.occupancy().used_pages, 0);
  engine.generate({request_for(random_tokens(700, 2), 20)});
  engine.resume(id);
  transcript.finish(engine);
  EXPECT_TRUE(agree(load(64).generate({request})[0], transcript.completions.at(id)));
}

// Chunks of 8 count as decode steps, so a reply is cached as it would be if it were read.
TEST_P(EveryCache, ExtendsAConversationWithItsReply) {
  const Request first = request_for(random_tokens(40, 1), 89);  // It ends as its second page fills.
  Engine warm = load(8);
  const std::vector<Token> turn = joined(first.prompt, warm.generate({first})[0].token_ids);
  const Request second = request_for(joined(turn, random_tokens(9, 2)), 60);
  const Completion completion = warm.generate({second})[0];
  EXPECT_EQ(completion.cached_tokens, 128);
  EXPECT_TRUE(agree(load(8).generate({second})[0], completion));
  EXPECT_EQ(accepted_drafts(completion) > 0, drafts());
  Engine cold = load(8);
  EXPECT_EQ(verdicts_of(warm, second), verdicts_of(cold, second));
}

TEST_P(EveryCache, RepeatsARequestToTheBit) {
  for (const int chunk : {20, 100, 512}) {
    Engine engine = load(chunk);
    for (const int size : {64, 65, 110, 128, 203}) {
      const Request request = request_for(random_tokens(size, size), 4);
      const Completion first = engine.generate({request})[0];
      const Completion repeat = engine.generate({request})[0];
      EXPECT_EQ(first.cached_tokens, 0);
      EXPECT_EQ(repeat.cached_tokens, (size - 1) / 64 * 64);
      EXPECT_TRUE(agree(first, repeat)) << size << " tokens in chunks of " << chunk;
    }
  }
}

TEST_P(EveryCache, BatchesVeryUnequalPrefixes) {
  const std::vector<Token> text = random_tokens(330, 1);
  std::vector<Request> requests;
  for (const int shared : {0, 70, 330})
    requests.push_back(request_for(joined({text.data(), size_t(shared)}, random_tokens(11, 2)), 5));
  Engine warm = load(64);
  warm.generate({request_for(text, 1)});
  const std::vector<Completion> together = warm.generate(requests);
  for (size_t i = 0; const int cached : {0, 64, 320}) {
    EXPECT_EQ(together[i].cached_tokens, cached);
    EXPECT_TRUE(agree(load(64).generate({requests[i]})[0], together[i])) << cached;
    ++i;
  }
}

INSTANTIATE_TEST_SUITE_P(PrefixCache, EveryCache,
                         testing::Combine(testing::Range(0, int{std::size(kVariants)}),
                                          testing::Values("f32", "bf16", "fp8", "q8")),
                         [](const auto& test) {
                           return std::string(kVariants[std::get<0>(test.param)].name) + "_" +
                                  std::get<1>(test.param);
                         });

TEST(PrefixCache, TwinsShareTheirPromptAndEndAsTheyWouldAlone) {
  const TinyCheckpoint model;
  std::vector<Request> twins;
  for (const int seed : {1, 2, 2}) twins.push_back(request_for(random_tokens(180, 1), 30, seed));
  const std::vector<Completion> together = model.load(serving(10, 100)).generate(twins);
  for (size_t i = 0; i < twins.size(); ++i) {
    EXPECT_EQ(together[i].cached_tokens, i == 0 ? 0 : 128);
    EXPECT_TRUE(agree(model.load(serving(10, 100)).generate({twins[i]})[0], together[i]));
  }
}

TEST(PrefixCache, ReportsOnlyWhatSurvived) {
  const TinyCheckpoint model;
  Engine engine = model.load(serving(5, 64));
  const Request request = request_for(random_tokens(200, 1), 5);
  const Completion cold = engine.generate({request})[0];
  const auto cached_tokens = [&] {
    const Completion completion = engine.generate({request})[0];
    EXPECT_TRUE(agree(cold, completion));
    return completion.cached_tokens;
  };
  EXPECT_EQ(engine.occupancy().cached_pages, 3);
  EXPECT_EQ(cached_tokens(), 192);
  engine.generate({request_for(random_tokens(200, 2), 1)});
  EXPECT_EQ(cached_tokens(), 64);
  engine.logits(random_tokens(300, 3));
  EXPECT_EQ(cached_tokens(), 0);
  engine.draft_logits(random_tokens(300, 3));
  EXPECT_EQ(cached_tokens(), 0);
  engine = model.load(serving(5, 64));
  EXPECT_EQ(cached_tokens(), 0);
}

TEST(PrefixCache, AFullContextEndsOrRefusesARequestThoughItsPrefixIsCached) {
  const TinyCheckpoint model;
  Engine engine = model.load(serving(3, 64));
  engine.generate({request_for(random_tokens(150, 1), 1)});
  const std::vector<Request> requests = {request_for(random_tokens(191, 1), 50),
                                         request_for(random_tokens(130, 1), 500)};
  const std::vector<Completion> completions = engine.generate(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    EXPECT_EQ(completions[i].cached_tokens, 128);
    EXPECT_EQ(requests[i].prompt.size() + completions[i].token_ids.size(), 192);
    EXPECT_EQ(completions[i].finish_reason, FinishReason::kLength);
  }
  for (const int size : {192, 193}) {
    EXPECT_TRUE(fails_with("context of 192",
                           [&] { engine.submit(request_for(random_tokens(size, 1), 1)); }));
  }
}

}  // namespace
}  // namespace abyssal
