// Small random models with a draft layer, and ways to compare what engines make of them.
#pragma once

#include <map>

#include "abyssal/abyssal.h"
#include "formats/traits.h"
#include "support.h"

namespace abyssal {

constexpr int kTinyVocab = 100;  // So that the best 100 log-probabilities are all of them.
constexpr Token kPoison = 99;    // Its embedding is NaN. No helper below ever gives it.

class TinyCheckpoint {
 public:
  // `changes` is a JSON object with keys that replace those of kTinyConfig. Only float32 has
  // the poison, which can't be quantised.
  explicit TinyCheckpoint(const std::string& changes = "{}",
                          WeightFormat format = WeightFormat::kF32, int threads = 1);

  const std::filesystem::path& path() const { return folder_.path(); }
  Engine load(const Options& options) const { return Engine(folder_.path(), options); }

 private:
  TemporaryFolder folder_;
};

// The exact mode, with two drafts and the prefix cache.
Options serving(int pages, int chunk);

std::vector<Token> random_tokens(int count, int seed);
std::vector<Token> joined(std::span<const Token> first, std::span<const Token> second);

// It reports every log-probability, and samples at a temperature at which some drafts stand.
Request request_for(std::vector<Token> prompt, int max_tokens, int seed = 0);

// Collects the events of an engine's steps.
struct Transcript {
  std::map<RequestId, Completion> completions;
  std::map<RequestId, std::string> errors;

  std::vector<Event> step(Engine& engine);
  void finish(Engine& engine);
};

// The largest relative L2 distance of a row's logits, which are taken with a mean of zero.
double distance(std::span<const Logprobs> expected, std::span<const Logprobs> actual);

// Equal tokens, and logits within `tolerance`. With 0, equal log-probabilities.
testing::AssertionResult agree(const Completion& expected, const Completion& actual,
                               double tolerance = 0);

int accepted_drafts(const Completion& completion);

}  // namespace abyssal
