// What steers a request's choice of tokens: constraints and biases.
#include <algorithm>
#include <stdexcept>

#include "tiny_engine.h"

namespace abyssal {
namespace {

void rule_out(Token token, std::span<uint32_t> allowed) {
  allowed[token / 32] &= ~(1U << token % 32);
}

class Constraints : public testing::Test {
 protected:
  TinyCheckpoint model;
};

TEST_F(Constraints, SeeEachTokenOnceDespiteDraftsAndPreemption) {
  std::vector<std::vector<Token>> calls;
  Request request = request_for(random_tokens(30, 1), 90);
  request.constraint = [&](std::span<const Token> generated, std::span<uint32_t> allowed) {
    calls.emplace_back(generated.begin(), generated.end());
    for (Token token = generated.size() % 9; token < kTinyVocab; token += 10)
      rule_out(token, allowed);
  };
  Options options = serving(3, 64);
  options.prefix_cache = false;
  Engine engine = model.load(options);
  const Completion drafted = engine.generate({request_for(random_tokens(60, 2), 100), request})[1];
  EXPECT_GT(engine.occupancy().preemptions, 0);
  EXPECT_GT(accepted_drafts(drafted), 0);
  EXPECT_LT(drafted.drafts.at(0).accepted, drafted.drafts.at(0).checked);

  const std::vector<Token>& tokens = drafted.token_ids;
  ASSERT_EQ(calls.size(), 90);
  for (int i = 0; i < 90; ++i) {
    ASSERT_EQ(calls[i], std::vector(tokens.begin(), tokens.begin() + i));
    ASSERT_NE(tokens[i] % 10, i % 9);
  }
  options.draft_tokens = 0;
  EXPECT_TRUE(agree(model.load(options).generate({request})[0], drafted));
}

TEST_F(Constraints, OutweighEverySamplingSetting) {
  Engine engine = model.load(serving(2, 64));
  Request request = request_for(random_tokens(5, 1), 8);
  request.constraint = [](std::span<const Token> generated, std::span<uint32_t> allowed) {
    for (Token token = 0; token < kTinyVocab; ++token) {
      if (token != 95 + std::ssize(generated) % 2) rule_out(token, allowed);
    }
  };
  request.sampling.logit_bias = {{3, 1e6}, {95, -1e6}};
  request.sampling.repetition_penalty = 1e6;
  for (const float temperature : {0.0F, 1e-30F, 1.0F, 1e6F}) {
    for (const auto& [top_k, top_p] : {std::pair(0, 1.0F), {5, 1.0F}, {0, 0.5F}}) {
      request.sampling.temperature = temperature;
      request.sampling.top_k = top_k;
      request.sampling.top_p = top_p;
      EXPECT_EQ(engine.generate({request})[0].token_ids,
                (std::vector{95, 96, 95, 96, 95, 96, 95, 96}));
    }
  }
}

TEST_F(Constraints, OneThatThrowsOrAllowsNothingEndsOnlyItsOwnRequest) {
  const Request sound = request_for(random_tokens(70, 1), 30);
  const Completion expected = model.load(serving(8, 64)).generate({sound})[0];
  // Some of these fail just after a draft has stood.
  for (size_t good = 0; good < 12; ++good) {
    Request throws = sound;
    throws.constraint = [&](std::span<const Token> generated, std::span<uint32_t>) {
      if (generated.size() == good) throw std::runtime_error("no parse");
    };
    Request allows_nothing = sound;  // It leaves the bits past the vocabulary set.
    allows_nothing.constraint = [&](std::span<const Token> generated, std::span<uint32_t> allowed) {
      for (Token token = 0; token < kTinyVocab && generated.size() == good; ++token)
        rule_out(token, allowed);
    };
    Engine engine = model.load(serving(8, 64));
    Transcript transcript;
    for (const Request& request : {throws, sound, allows_nothing}) engine.submit(request);
    transcript.finish(engine);

    EXPECT_TRUE(agree(expected, transcript.completions[1]));
    EXPECT_EQ(transcript.errors, (std::map<RequestId, std::string>{
                                     {0, "no parse"}, {2, "the constraint allows no token"}}));
    for (const RequestId id : {0, 2}) {
      EXPECT_EQ(transcript.completions[id].finish_reason, FinishReason::kError);
      EXPECT_EQ(transcript.completions[id].token_ids.size(), good);
    }
    EXPECT_EQ(engine.occupancy().used_pages, 0);
  }
}

TEST_F(Constraints, ABiasMovesTheChoiceByItsSizeAndLeavesTheLogprobs) {
  Engine engine = model.load(serving(2, 64));
  Request request = request_for(random_tokens(5, 1), 1);
  request.sampling.temperature = 0;
  request.sampling.logit_bias = {};
  const std::vector<TokenLogprob> best = engine.generate({request})[0].logprobs[0].best;
  const auto chosen = [&](Token token, float bias) {
    request.sampling.logit_bias = {{token, bias}};
    return engine.generate({request})[0].logprobs[0].chosen;
  };
  const float gap = best[0].logprob - best[9].logprob;
  EXPECT_EQ(chosen(best[9].token, 0.99F * gap).token, best[0].token);
  EXPECT_EQ(chosen(best[9].token, 1.01F * gap).token, best[9].token);
  EXPECT_EQ(chosen(best[9].token, 1.01F * gap).logprob, best[9].logprob);
  EXPECT_EQ(chosen(best[0].token, -100).token, best[1].token);
}

}  // namespace
}  // namespace abyssal
