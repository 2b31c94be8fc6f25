#include "engine/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/random.h"
#include "support.h"

namespace abyssal {
namespace {

using Shares = std::vector<double>;

// Holds the draws at 20000 positions to the given proportions, within five standard deviations.
void expect_draws(Sampling sampling, const Shares& probabilities, const Shares& expected) {
  constexpr int kDraws = 20000;
  std::vector<float> logits;
  for (const double probability : probabilities)
    logits.push_back(static_cast<float>(std::log(probability)));
  sampling.seed = 7;
  const Sampler sampler(sampling, {});
  const std::vector<Token> history(kDraws);
  std::vector<int> counts(logits.size());
  for (int i = 1; i <= kDraws; ++i)
    ++counts[sampler.sample(logits, std::span(history).first(i), i)];

  double total = 0;
  for (const double share : expected) total += share;
  for (size_t token = 0; token < logits.size(); ++token) {
    const double p = expected[token] / total;
    EXPECT_NEAR(counts[token], p * kDraws, 5 * std::sqrt(kDraws * p * (1 - p)))
        << "token " << token;
  }
}

Sampling at(float temperature) {
  Sampling sampling;
  sampling.temperature = temperature;
  return sampling;
}

TEST(Sampler, Temperature) {
  expect_draws(at(1), {1, 4, 2, 3}, {1, 4, 2, 3});
  expect_draws(at(0.5), {1, 4, 2, 3}, {1, 16, 4, 9});
  expect_draws(at(1e-30), {1, 4, 2, 3}, {0, 1, 0, 0});
  expect_draws(at(0), {1, 4, 4, 3}, {0, 1, 0, 0});
}

TEST(Sampler, FiltersApplyInOrder) {
  Sampling sampling = at(1);
  sampling.top_k = 3;
  expect_draws(sampling, {1, 4, 2, 3}, {0, 4, 2, 3});
  sampling.top_p = 0.75;  // The two best hold 7/9 of what top-k left, though only 7/10 of all.
  expect_draws(sampling, {1, 4, 2, 3}, {0, 4, 0, 3});
  sampling.top_p = 0;
  expect_draws(sampling, {1, 4, 2, 3}, {0, 1, 0, 0});
  sampling = at(1);
  sampling.min_p = 0.4;
  expect_draws(sampling, {1, 4, 2, 3}, {0, 4, 2, 3});
}

TEST(Sampler, NucleusLargerThanTheFirstSort) {
  Sampling sampling = at(1);
  sampling.top_p = 0.4999;
  Shares first_half(200);
  std::fill_n(first_half.begin(), 100, 1);
  expect_draws(sampling, Shares(200, 1), first_half);
}

// The plainest way to draw, for a sampler that takes short cuts through a large vocabulary.
Token draw_by_sorting(const std::vector<float>& logits, int top_k, double top_p, double min_p,
                      double point) {
  std::vector<Token> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const double best = std::ranges::max(logits);
  const auto weight = [&](Token token) { return std::exp(logits[token] - best); };
  const auto reaching = [&](double share) {
    double left =
        share * std::transform_reduce(tokens.begin(), tokens.end(), 0.0, std::plus(), weight);
    return std::ranges::find_if(tokens, [&](Token token) { return (left -= weight(token)) < 0; });
  };
  if (top_k > 0 || top_p < 1) std::ranges::stable_sort(tokens, std::greater(), weight);
  if (top_k > 0) tokens.resize(top_k);
  if (top_p < 1) tokens.erase(reaching(top_p) + 1, tokens.end());
  std::erase_if(tokens, [&](Token token) { return weight(token) < min_p; });
  return *reaching(point);
}

TEST(Sampler, ALargeVocabularyWithTiesDrawsAsAFullSortWould) {
  std::vector<float> logits(3001);
  const std::vector<Token> history(1);
  for (uint64_t seed = 0; seed < 240; ++seed) {
    fill_random(seed, 9, logits.data(), std::ssize(logits));
    for (float& logit : logits) logit = std::round(logit * logit * logit / 8) / 8 - 20;
    Sampling sampling = at(1);
    const int top_k = std::array{0, 0, 1, 7, 500}[seed % 5];
    const float top_p = std::array{1.0F, 0.5F, 0.99F}[seed % 3];
    const float min_p = std::array{0.0F, 0.05F}[seed % 2];
    sampling.top_k = top_k;
    sampling.top_p = top_p;
    sampling.min_p = min_p;
    sampling.seed = seed;
    EXPECT_EQ(Sampler(sampling, {}).sample(logits, history, 1),
              draw_by_sorting(logits, top_k, top_p, min_p, random_unit(seed, 1)))
        << seed;
    EXPECT_EQ(Sampler(at(0), {}).sample(logits, history, 1),
              std::ranges::max_element(logits) - logits.begin());
  }
}

TEST(Sampler, Penalties) {
  const auto pick = [](const Sampling& sampling, const std::vector<float>& logits) {
    const std::vector<Token> tokens = {0, 0, 1, 1, 2};  // The prompt is the first two.
    return Sampler(sampling, {}).sample(logits, tokens, 2);
  };
  Sampling repetition;
  repetition.repetition_penalty = 2;
  EXPECT_EQ(pick(repetition, {4, 0, 0, 2.1}), 3);
  EXPECT_EQ(pick(repetition, {4, 0, 0, 1.9}), 0);
  EXPECT_EQ(pick(repetition, {-1, -9, -9, -1.9}), 3);
  Sampling presence;
  presence.presence_penalty = 1;
  EXPECT_EQ(pick(presence, {1, 1.9, 0, 0}), 0);
  EXPECT_EQ(pick(presence, {1, 2.1, 0, 0}), 1);
  Sampling frequency;
  frequency.frequency_penalty = 1;
  EXPECT_EQ(pick(frequency, {0, 3.9, 3, 0}), 2);
  EXPECT_EQ(pick(frequency, {0, 4.1, 3, 0}), 1);
}

TEST(Sampler, UnsetFieldsTakeTheCheckpointsValues) {
  const std::vector<Token> tokens = {0};
  const std::vector<float> logits = {4, 3};
  Sampling defaults;
  defaults.repetition_penalty = 2;
  Sampling asked;
  EXPECT_EQ(Sampler(asked, defaults).sample(logits, tokens, 1), 1);
  asked.repetition_penalty = 1;
  EXPECT_EQ(Sampler(asked, defaults).sample(logits, tokens, 1), 0);
}

TEST(Sampler, RefusesImpossibleSettings) {
  for (const float temperature : {-1.0F, NAN, INFINITY}) {
    EXPECT_TRUE(fails_with("temperature", [&] { return Sampler(at(temperature), {}); }));
  }
}

TEST(Sampler, Logprobs) {
  const std::vector<float> logits = {1000, 1001, 1001};
  const std::vector<TokenLogprob> best = best_logprobs(logits, log_sum_exp(logits), 5);
  ASSERT_EQ(best.size(), 3);
  EXPECT_EQ(best[0].token, 1);
  EXPECT_EQ(best[2].token, 0);
  EXPECT_NEAR(best[2].logprob, -std::log(1 + 2 * std::exp(1)), 1e-6);
}

}  // namespace
}  // namespace abyssal
