#include <future>

#include "tiny_engine.h"

namespace abyssal {
namespace {

// Loading, prefill, sparse attention, drafts and sampling, for a ragged batch.
std::vector<Completion> serve(const std::filesystem::path& model, const std::string& cache,
                              int threads) {
  Options options = serving(8, 96);
  options.weights = "auto";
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
  const TinyCheckpoint exact;
  const TinyCheckpoint rounded("{}", WeightFormat::kQ4);
  auto other = std::async(std::launch::async, serve, rounded.path(), "q8", 3);
  expect_equal(serve(exact.path(), "f32", 1), serve(exact.path(), "f32", 4));
  expect_equal(serve(rounded.path(), "q8", 1), other.get());
}

TEST(Threads, AConversionBySeveralRepeatsOneByOne) {
  const TinyCheckpoint by_one("{}", WeightFormat::kQ8, 1);
  const TinyCheckpoint by_four("{}", WeightFormat::kQ8, 4);
  expect_equal(serve(by_one.path(), "bf16", 1), serve(by_four.path(), "bf16", 4));
}

}  // namespace
}  // namespace abyssal
