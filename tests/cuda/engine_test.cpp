// A small V3.2 with drafts, from requests to tokens.
#include "tiny_engine.h"

namespace abyssal {
namespace {

Options on_gpu(const char* experts = "gpu") {
  Options options = serving(8, 48);
  options.device = "cuda";
  options.experts = experts;
  return options;
}

// One turns sparse on its way, and the others cross a page and join late.
std::vector<Request> requests() {
  return {request_for(random_tokens(124, 1), 8, 1), request_for(random_tokens(3, 2), 6, 2),
          request_for(random_tokens(61, 3), 6, 3)};
}

TEST(GpuEngine, GivesTheCpusLogitsWhereverTheExpertsAre) {
  const TinyCheckpoint model;
  const std::vector<Completion> expected = model.load(serving(8, 48)).generate(requests());
  for (const char* experts : {"gpu", "cpu"}) {
    Engine engine = model.load(on_gpu(experts));
    EXPECT_EQ(engine.info().cpu_expert_layers, experts[0] == 'c' ? 3 : 0);
    const std::vector<Completion> actual = engine.generate(requests());
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_TRUE(agree(expected[i], actual[i], 1e-4)) << experts << " " << i;
  }
}

TEST(GpuEngine, SamplesAsTheHostDoes) {
  const TinyCheckpoint model;
  Request request = request_for(random_tokens(3, 1), 12, 5);
  request.logprobs = {};
  request.sampling.logit_bias = {};
  request.stop_token_ids = {kPoison};
  request.sampling.top_k = 9;
  request.sampling.top_p = 0.9F;
  const Completion expected = model.load(serving(8, 48)).generate({request})[0];
  const Completion actual = model.load(on_gpu()).generate({request})[0];
  EXPECT_GT(expected.token_ids.size(), 5);
  EXPECT_EQ(actual.token_ids, expected.token_ids);
  EXPECT_EQ(accepted_drafts(actual), accepted_drafts(expected));
}

TEST(GpuEngine, AFailedRequestHarmsNoOther) {
  const TinyCheckpoint model;
  Options options = on_gpu();
  options.cache = "fp8";
  const Request sound = request_for(random_tokens(5, 1), 5);
  Request poisoned = request_for({1, kPoison, 2}, 5);
  poisoned.sampling.logit_bias = {};  // So that the GPU samples it.
  const auto beside = [&](const Request& other) {
    Engine engine = model.load(options);
    engine.submit(other);
    engine.submit(sound);
    Transcript transcript;
    transcript.finish(engine);
    return transcript;
  };
  Transcript transcript = beside(poisoned);
  EXPECT_NE(transcript.errors.at(0).find("NaN"), std::string::npos);
  EXPECT_TRUE(agree(beside(request_for({1, 3, 2}, 1)).completions[1], transcript.completions[1]));
}

}  // namespace
}  // namespace abyssal
