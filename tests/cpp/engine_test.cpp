#include <sys/resource.h>

#include <cmath>
#include <thread>

#include "abyssal/abyssal.h"
#include "checkpoint/random_source.h"
#include "model/weight_table.h"
#include "tiny_engine.h"
#include "weights/converter.h"

namespace abyssal {
namespace {

class Engines : public testing::Test {
 protected:
  Engines() {
    const ModelConfig config = parse_config(kTinyConfig, "tiny");
    RandomSource source(config.storage, config.layers());
    write_converted(folder.path(), plan_weights(weight_table(config), source, WeightFormat::kF32),
                    source, {{"config.json", kTinyConfig}}, 1, {});
  }

  Engine load(int max_context) const {
    Options options;
    options.max_context = max_context;
    return Engine(folder.path(), options);
  }

  static Request request(int prompt_size, std::optional<int> max_tokens) {
    Request request;
    for (int i = 0; i < prompt_size; ++i) request.prompt.push_back((prompt_size + 7 * i) % 101);
    request.max_tokens = max_tokens;
    return request;
  }

  TemporaryFolder folder;
};

TEST_F(Engines, PreemptedRequestsEndAsTheyWouldAlone) {
  Engine engine = load(192);
  const std::vector<Request> requests = {request(60, 90), request(50, 100), request(3, 70)};
  const std::vector<Completion> together = engine.generate(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    EXPECT_EQ(together[i].token_ids, engine.generate({requests[i]})[0].token_ids);
    EXPECT_EQ(together[i].token_ids.size(), requests[i].max_tokens);
  }
}

TEST_F(Engines, LogitsLeaveQueuedRequestsIntact) {
  Engine engine = load(128);
  const std::vector<Token> expected = engine.generate({request(20, 10)})[0].token_ids;
  std::vector<Token> tokens;
  for (engine.submit(request(20, 10)); !engine.idle(); engine.logits(request(100, 1).prompt)) {
    for (const Event& event : engine.step()) tokens.push_back(event.token.value());
  }
  EXPECT_EQ(tokens, expected);
}

TEST_F(Engines, TheContextEndsAGenerationAndRefusesAFullPrompt) {
  Engine engine = load(70);
  const Completion completion = engine.generate({request(65, {})})[0];
  EXPECT_EQ(completion.token_ids.size(), 5);
  EXPECT_EQ(completion.finish_reason, FinishReason::kLength);
  EXPECT_TRUE(fails_with("context of 70", [&] {
    engine.generate({request(5, 5), request(70, 1)});
  }));
  EXPECT_TRUE(engine.idle());
}

TEST_F(Engines, TwoRunAtOnce) {
  const auto generate = [&] { return load(128).generate({request(30, 20)})[0].token_ids; };
  std::vector<Token> other;
  std::thread thread([&] { other = generate(); });
  const std::vector<Token> tokens = generate();
  thread.join();
  EXPECT_EQ(tokens, other);
}

// Page faults stand for both time and memory here, and unlike time they don't vary from run to run.
TEST_F(Engines, WorkFollowsUseAndNotCapacity) {
  const auto faults = [&](int max_context) {
    Engine engine = load(max_context);
    rusage before{};
    rusage after{};
    getrusage(RUSAGE_SELF, &before);
    engine.generate({request(30, 5)});
    getrusage(RUSAGE_SELF, &after);
    return after.ru_minflt - before.ru_minflt;
  };
  const int64_t small = faults(1024);
  EXPECT_LT(faults(1 << 20), small + 200);  // That cache has 220,000 pages.
}

TEST_F(Engines, EvaluationFollowsFromTheLogits) {
  Engine engine = load(128);
  const std::vector<Token> text = request(9, 1).prompt;
  const std::vector<float> logits = engine.logits(text);
  double surprise = 0;
  for (size_t i = 0; i < 8; ++i) {
    double total = 0;
    for (size_t token = 0; token < 101; ++token) total += std::exp(logits[i * 101 + token]);
    surprise += std::log(total) - logits[i * 101 + text[i + 1]];
  }
  const Evaluation evaluation = evaluate(engine, text, {9, {}, &engine});
  EXPECT_NEAR(evaluation.perplexity, std::exp(surprise / 8), 1e-3);
  EXPECT_EQ(evaluation.comparison.value().kl_divergence, 0);
  EXPECT_EQ(evaluate(engine, text, {4, {}, nullptr}).scored_tokens, 6);
  EXPECT_EQ(evaluate(engine, text, {4, 0, nullptr}).scored_tokens, 9);
}

TEST_F(Engines, RanksOfAnotherKindAreRefused) {
  struct Homemade final : Ranks {
    const Seat& seat() const override { return place; }
    std::optional<std::string> failure() const override { return {}; }
    void suspect() override {}
    bool leave(const std::string& /*complaint*/) override { return true; }

    Seat place{0, 2};
  };
  Options options;
  options.ranks = std::make_shared<Homemade>();
  EXPECT_TRUE(fails_with("join_mpi", [&] { Engine(folder.path(), options); }));
}

// Drafts share their row's reading of the keys, also across a new split and a change of its size.
TEST(Engine, AttentionInIntegersIgnoresDraftsAndThreads) {
  const TinyCheckpoint model(R"({"kv_lora_rank": 64, "qk_rope_head_dim": 64,
                                 "qk_nope_head_dim": 64, "v_head_dim": 64,
                                 "model_type": "deepseek_v3"})");
  for (const char* cache : {"bf16", "q8"}) {
    for (const int prompt : {55, 245}) {
      const auto reply = [&](int drafts, int threads) {
        Options options = serving(5, 256);
        options.cache = cache;
        options.draft_tokens = drafts;
        options.threads = threads;
        return model.load(options).generate({request_for(random_tokens(prompt, 1), 20)}).at(0);
      };
      EXPECT_TRUE(agree(reply(0, 1), reply(3, 1))) << cache << prompt;
      EXPECT_TRUE(agree(reply(0, 1), reply(2, 3))) << cache << prompt;
    }
  }
}

TEST(Engine, ManyThreadsTakeLongerStepsWithTheSameBits) {
  const TinyCheckpoint model(R"({"max_position_embeddings": 2048})", WeightFormat::kQ8);
  Options options = serving(18, 512);
  options.weights = "auto";
  options.prefill_chunk.reset();
  const Request request = request_for(random_tokens(1100, 1), 4);
  const Completion expected = model.load(options).generate({request}).at(0);
  options.threads = 32;
  Engine many = model.load(options);
  EXPECT_EQ(many.info().step_tokens, 1024);
  EXPECT_TRUE(agree(expected, many.generate({request}).at(0)));
  options.prefill_chunk = 512;
  EXPECT_EQ(describe(model.path(), options).step_tokens, 512);
}

}  // namespace
}  // namespace abyssal
