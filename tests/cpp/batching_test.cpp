// A request ends as it would alone, whatever else the engine is doing.
#include <cmath>
#include <random>

#include "engine/sampler.h"
#include "tiny_engine.h"

namespace abyssal {
namespace {

constexpr double kExact = 1e-4;

class Batching : public testing::Test {
 protected:
  // On an engine that neither reuses, drafts nor cuts a prompt into chunks.
  Completion alone(const Request& request) { return solo_.generate({request})[0]; }
  std::vector<float> logits(std::span<const Token> tokens) { return solo_.logits(tokens); }

  TinyCheckpoint model;

 private:
  Engine solo_ = [&] {
    Options options = serving(8, 512);
    options.prefix_cache = false;
    options.draft_tokens = 0;
    return model.load(options);
  }();
};

TEST_F(Batching, RandomTrafficLosesNoPageAndChangesNoLogits) {
  constexpr size_t kRequests = 30;
  for (const int chunk : {24, 64, 100}) {
    SCOPED_TRACE(testing::Message() << "chunk and seed " << chunk);
    std::mt19937 generator(chunk);
    const auto below = [&](size_t limit) { return static_cast<int>(generator() % limit); };
    Options options = serving(9, chunk);
    options.max_sequences = 5;
    Engine engine = model.load(options);
    Transcript transcript;
    std::vector<Request> requests;

    // The start of a common text, or of an earlier conversation with its reply, and then news.
    const auto arrive = [&] {
      std::vector<Token> old = random_tokens(200, below(2));
      if (!requests.empty() && below(2) == 0) {
        const int id = below(requests.size());
        old = joined(requests[id].prompt, transcript.completions[id].token_ids);
      }
      old.resize(std::min<size_t>(old.size(), 20 + below(240)));
      if (below(4) == 0) old[0] = below(kPoison);  // Equal pages, after another beginning.
      const std::vector<Token> news = random_tokens(below(30), requests.size() + 2);
      Request request = request_for(joined(old, news), 1 + below(120));
      request.sampling.seed = below(3);
      if (below(6) == 0) request.prompt_logprobs = kTinyVocab;
      engine.submit(requests.emplace_back(request));
    };
    while (requests.size() < kRequests || !engine.idle()) {
      if (requests.size() < kRequests && (engine.idle() || below(10) == 0)) arrive();
      if (below(25) == 0) engine.cancel(below(requests.size()));
      if (below(60) == 0 && !transcript.completions.empty())
        engine.cancel(transcript.completions.rbegin()->first);
      transcript.step(engine);
    }

    int reused = 0;
    int accepted = 0;
    int cut_short = 0;
    int sparse = 0;
    for (const auto& [id, completion] : transcript.completions) {
      if (completion.token_ids.empty()) continue;
      Request& request = requests[id];
      if (completion.finish_reason == FinishReason::kNone) {
        request.max_tokens = completion.token_ids.size();
        ++cut_short;
      }
      EXPECT_TRUE(agree(alone(request), completion, kExact)) << "request " << id;
      reused += completion.cached_tokens > 0 ? 1 : 0;
      accepted += accepted_drafts(completion);
      sparse += request.prompt.size() > 128 ? 1 : 0;
    }
    EXPECT_TRUE(transcript.errors.empty());
    EXPECT_GT(reused, 0);
    EXPECT_GT(accepted, 0);
    EXPECT_GT(cut_short, 0);
    EXPECT_GT(sparse, 0);
    EXPECT_GT(engine.occupancy().preemptions, 0);
    EXPECT_EQ(engine.occupancy().used_pages, 0);
    EXPECT_EQ(engine.generate({request_for(random_tokens(9 * 64 - 1, 5), 1)})[0].finish_reason,
              FinishReason::kLength);
  }
}

TEST_F(Batching, CancellingFreesThePagesAtOnceAtAnyStage) {
  Options options = serving(10, 64);
  options.max_sequences = 2;
  Engine engine = model.load(options);
  const RequestId decoding = engine.submit(request_for(random_tokens(10, 1), 40));
  const RequestId reading = engine.submit(request_for(random_tokens(300, 2), 40));
  const RequestId queued = engine.submit(request_for(random_tokens(10, 3), 40));
  for (int i = 0; i < 3; ++i) engine.step();
  EXPECT_EQ(engine.occupancy().running, 2);
  EXPECT_EQ(engine.occupancy().waiting, 1);
  EXPECT_EQ(engine.occupancy().used_pages, 6);

  engine.cancel(queued);
  EXPECT_EQ(engine.occupancy().waiting, 0);
  engine.cancel(reading);
  EXPECT_EQ(engine.occupancy().used_pages, 1);
  EXPECT_EQ(engine.step().at(0).request, decoding);
  engine.cancel(decoding);
  engine.cancel(decoding);
  EXPECT_EQ(engine.occupancy().used_pages, 0);
  EXPECT_TRUE(engine.idle());
  EXPECT_TRUE(engine.step().empty());
}

TEST_F(Batching, PromptLogprobsFollowFromTheLogitsWhateverTheChunkAndTheCache) {
  Request request = request_for(random_tokens(150, 1), 3);
  request.prompt_logprobs = kTinyVocab;
  const std::vector<float> all = logits(request.prompt);
  std::vector<Logprobs> expected;
  for (size_t i = 1; i < request.prompt.size(); ++i) {
    const auto row = std::span(all).subspan((i - 1) * kTinyVocab, kTinyVocab);
    const double total = log_sum_exp(row);
    const Token next = request.prompt[i];
    expected.push_back(
        {{next, static_cast<float>(row[next] - total)}, best_logprobs(row, total, kTinyVocab)});
  }
  for (const int chunk : {1, 37, 149, 512}) {
    Engine engine = model.load(serving(4, chunk));
    engine.generate({request});
    const Completion completion = engine.generate({request})[0];
    EXPECT_EQ(completion.cached_tokens, 0);
    ASSERT_LT(distance(expected, completion.prompt_logprobs), kExact) << chunk;
    for (size_t i = 0; i < expected.size(); ++i)
      ASSERT_NEAR(completion.prompt_logprobs[i].chosen.logprob, expected[i].chosen.logprob, kExact);
  }
}

TEST_F(Batching, APromptThatIsPreemptedIsScoredOnce) {
  Request scored = request_for(random_tokens(250, 2), 3);
  scored.prompt_logprobs = kTinyVocab;
  for (const bool prefix_cache : {false, true}) {
    Options options = serving(5, 8);
    options.prefix_cache = prefix_cache;
    Engine engine = model.load(options);
    Transcript transcript;
    engine.submit(request_for(random_tokens(40, 1), 40));
    const RequestId id = engine.submit(scored);
    while (engine.occupancy().preemptions == 0 && !engine.idle()) transcript.step(engine);
    ASSERT_FALSE(transcript.completions.contains(id)) << "it was not preempted in its prompt";
    transcript.finish(engine);
    EXPECT_TRUE(agree(alone(scored), transcript.completions[id], kExact));
  }
}

TEST_F(Batching, LogitsThatAreNotFiniteFailOnlyTheirOwnRequest) {
  const Request sound = request_for(random_tokens(50, 1), 40);
  Request in_prompt = request_for(joined({&kPoison, 1}, random_tokens(100, 2)), 5);
  Request scored = in_prompt;
  scored.prompt_logprobs = 1;
  Request in_reply = request_for(random_tokens(20, 3), 5);
  in_reply.sampling.logit_bias = {{kPoison, 1e6}};

  Engine engine = model.load(serving(6, 64));
  Transcript transcript;
  for (const Request& request : {in_prompt, sound, scored, in_reply}) engine.submit(request);
  transcript.finish(engine);
  EXPECT_TRUE(agree(alone(sound), transcript.completions[1], kExact));
  for (const RequestId id : {0, 2, 3}) {
    EXPECT_EQ(transcript.completions[id].finish_reason, FinishReason::kError);
    EXPECT_NE(transcript.errors[id].find("NaN"), std::string::npos);
  }
  EXPECT_EQ(transcript.completions[3].token_ids, std::vector{kPoison});
  EXPECT_EQ(engine.occupancy().used_pages, 0);

  const Request in_their_pages = request_for(random_tokens(330, 4), 5);
  EXPECT_TRUE(agree(alone(in_their_pages), engine.generate({in_their_pages})[0], kExact));
}

// Within a chunk a NaN also reaches earlier rows, since a masked value is multiplied by zero.
TEST_F(Batching, ANanSpoilsNoPrefixForOthers) {
  const Request sound = request_for(random_tokens(66, 1), 3);
  const Completion expected = alone(sound);
  const Request poisoned = request_for(joined(sound.prompt, std::vector(200, kPoison)), 3);
  for (const int chunk : {7, 9, 35, 50, 70, 100, 512}) {
    Engine engine = model.load(serving(8, chunk));
    Transcript transcript;
    engine.submit(poisoned);
    engine.submit(sound);
    transcript.finish(engine);
    EXPECT_EQ(transcript.completions[0].finish_reason, FinishReason::kError);
    EXPECT_TRUE(agree(expected, transcript.completions[1], kExact)) << chunk;
  }
}

TEST_F(Batching, CheckRefusesWhatSubmitWouldAndQueuesNothing) {
  Engine engine = model.load(serving(1, 64));
  const auto refuses = [&](const std::string& cause, const auto& change) {
    Request request = request_for(random_tokens(63, 1), 5);
    engine.check(request);
    change(request);
    EXPECT_TRUE(fails_with(cause, [&] { engine.check(request); }));
    EXPECT_TRUE(fails_with(cause, [&] { engine.submit(request); }));
  };
  refuses("context of 64", [](Request& request) { request.prompt.push_back(1); });
  refuses("prompt_logprobs", [](Request& request) { request.prompt_logprobs = -1; });
  refuses("prompt_logprobs", [](Request& request) { request.prompt_logprobs = 101; });
  for (const Token token : {-1, kTinyVocab})
    refuses("vocabulary", [&](Request& request) { request.sampling.logit_bias = {{token, 1}}; });
  for (const float bias : {NAN, -INFINITY})
    refuses("logit_bias", [&](Request& request) { request.sampling.logit_bias = {{1, bias}}; });
  EXPECT_TRUE(engine.idle());
}

}  // namespace
}  // namespace abyssal
