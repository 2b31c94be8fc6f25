#include <future>

#include "tiny_engine.h"

namespace abyssal {
namespace {

// Loading, prefill, sparse attention, drafts and sampling, for a ragged batch.
std::vector<Completion> serve(const std::filesystem::path& model, const std::string& weights,
                              const std::string& cache, int threads) {
  Options options = serving(8, 96);
  options.weights = weights;
  options.cache = cache;
  options.threads = threads;
  return Engine(model, options)
      .generate({request_for(random_tokens(140, 1), 6), request_for(random_tokens(9, 2), 12)});
}

void expect_equal(const std::vector<Completion>& expected, const std::vector<Completion>& actual) {
  ASSERT_EQ(expected.size(), actual.size());
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(agree(expected[i], actual[i]));
}

TEST(Threads, TwoEnginesOfSeveralEachRepeatWhatOneThreadGives) {
  const TinyCheckpoint model;
  auto other = std::async(std::launch::async, serve, model.path(), "q4", "q8", 3);
  expect_equal(serve(model.path(), "f32", "f32", 1), serve(model.path(), "f32", "f32", 4));
  expect_equal(serve(model.path(), "q4", "q8", 1), other.get());
}

TEST(Threads, AConversionBySeveralRepeatsALoadByOne) {
  const TinyCheckpoint model;
  const TemporaryFolder converted;
  Options options;
  options.weights = "q8";
  options.threads = 4;
  convert(model.path(), converted.path(), options);
  expect_equal(serve(model.path(), "q8", "bf16", 1), serve(converted.path(), "auto", "bf16", 4));
}

}  // namespace
}  // namespace abyssal
