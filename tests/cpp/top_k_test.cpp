#include "backend/cpu/top_k.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/numbers.h"
#include "core/random.h"

namespace abyssal::cpu {
namespace {

void expect_a_full_sorts_choice(const std::vector<float>& scores) {
  std::vector<int32_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return scores[a] > scores[b]; });
  for (const size_t k : {size_t{1}, scores.size() / 16 + 1, scores.size() - 1, scores.size()}) {
    std::vector<int32_t> expected(order.begin(), order.begin() + static_cast<int>(k));
    std::ranges::sort(expected);
    std::vector<int32_t> chosen(k);
    top_k(scores, chosen);
    EXPECT_EQ(chosen, expected) << "k = " << k;
  }
}

TEST(TopK, NearlyEqualScores) {
  for (const float base : {1.0F, -3.0F}) {
    for (const uint32_t steps : {1U, 3U, 5000U}) {
      std::vector<float> scores(32768);
      for (size_t i = 0; i < scores.size(); ++i)
        scores[i] = float_of(bits_of(base) + random_bits(1, i) % steps);
      expect_a_full_sorts_choice(scores);
    }
  }
}

TEST(TopK, ASampleThatMisleads) {
  std::vector<float> scores(32768);
  fill_random(3, 1, scores.data(), std::ssize(scores));
  expect_a_full_sorts_choice(scores);
  for (const float change : {10.0F, -20.0F}) {
    for (size_t i = 0; i < scores.size(); i += 49) scores[i] += change;
    expect_a_full_sorts_choice(scores);
  }
}

TEST(TopK, BothSignsZerosAndInfinities) {
  std::vector<float> scores(1000);
  fill_random(2, 50, scores.data(), 1000);
  expect_a_full_sorts_choice(scores);
  expect_a_full_sorts_choice({-0.0F, 0.0F, -0.0F, -1e-45F});
  expect_a_full_sorts_choice({-INFINITY, 1, INFINITY, -INFINITY, 0});
}

}  // namespace
}  // namespace abyssal::cpu
