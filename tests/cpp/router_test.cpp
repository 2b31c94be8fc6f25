#include "backend/host/router.h"

#include <gtest/gtest.h>

#include <cmath>
#include <set>
#include <vector>

namespace abyssal {
namespace {

using Experts = std::vector<int32_t>;
using enum RouterSpec::Scoring;

struct Choice {
  Experts experts;
  std::vector<float> weights;
};

Choice route(const RouterSpec& spec, int count, std::vector<float> logits,
             const std::vector<float>& bias = {}) {
  Choice choice{Experts(count), std::vector<float>(count)};
  std::vector<float> scratch(router_scratch_floats(static_cast<int>(logits.size())));
  route_row(spec, logits, bias.empty() ? nullptr : bias.data(), scratch.data(), choice.experts,
            choice.weights.data());
  return choice;
}

std::vector<float> logs(std::vector<float> values) {
  for (float& value : values) value = std::log(value);
  return values;
}

TEST(Router, ScalesSoftmaxScoresWithoutNormalizing) {
  const Choice choice = route({.scale = 2.5}, 2, logs({1, 4, 2, 3}));
  EXPECT_EQ(choice.experts, (Experts{1, 3}));
  EXPECT_FLOAT_EQ(choice.weights[0], 1.0);
  EXPECT_FLOAT_EQ(choice.weights[1], 0.75);
}

TEST(Router, SoftplusNeitherOverflowsNorLosesSmallScores) {
  const RouterSpec spec{kSqrtSoftplus, 1, 1, 2, true, 1.5};
  const auto weights = [&](float a, float b) { return route(spec, 2, {a, b}).weights; };
  EXPECT_EQ(weights(400, 100), (std::vector{1.0F, 0.5F}));
  // Far below zero softplus is exp, and log(1 + that) would be 0.
  const std::vector<float> small = weights(-30, -30 - std::log(4.0F));
  EXPECT_NEAR(small[0], 1.0, 1e-5);
  EXPECT_NEAR(small[1], 0.5, 1e-5);
  EXPECT_EQ(weights(-200, -200), (std::vector{0.0F, 0.0F}));
}

TEST(Router, RanksGroupsByTheirBestOrTheirTwoBest) {
  const std::vector<float> logits = logs({9, 1, 8, 7});
  EXPECT_EQ(route({kSoftmax, 2, 1, 1}, 2, logits).experts, (Experts{0, 1}));
  EXPECT_EQ(route({kSoftmax, 2, 1, 2}, 2, logits).experts, (Experts{2, 3}));
}

TEST(Router, BiasChoosesButDoesNotWeigh) {
  const Choice choice = route({kSigmoid, 1, 1, 2, true, 2.5}, 2, logs({1, 3, 9}), {5, 5, 0});
  EXPECT_EQ(choice.experts, (Experts{1, 0}));
  EXPECT_FLOAT_EQ(choice.weights[0], 2.5 * 0.75 / 1.25);
  EXPECT_FLOAT_EQ(choice.weights[1], 2.5 * 0.5 / 1.25);
}

TEST(Router, ExcludedGroupsLoseToNegativeKeys) {
  EXPECT_EQ(route({kSigmoid, 2, 1, 2}, 2, {0, 0, 0, 0}, {-9, -9, -3, -2}).experts, (Experts{3, 2}));
}

TEST(Router, SmallBiasDifferencesCount) {
  EXPECT_EQ(route({kSigmoid}, 2, {0, 0, 0, 0}, {4.001, 4.003, 4.0, 4.002}).experts,
            (Experts{1, 3}));
}

TEST(Router, TiesGoToTheLowestIndex) {
  EXPECT_EQ(route({kSigmoid, 4, 2, 2}, 3, std::vector<float>(8)).experts, (Experts{0, 1, 2}));
}

TEST(Router, OneNanScoreOrBiasReachesTheWeights) {
  EXPECT_TRUE(std::isnan(route({kSigmoid, 2, 1, 2}, 1, {9, 9, -9, NAN}).weights[0]));
  EXPECT_TRUE(std::isnan(route({kSigmoid, 2, 1, 2}, 1, {9, 9, -9, -9}, {0, 0, 0, NAN}).weights[0]));
}

TEST(Router, NanStillGivesDistinctExperts) {
  const Choice choice = route({kSigmoid, 4, 2, 2, true}, 4, std::vector<float>(8, NAN));
  EXPECT_EQ(std::set(choice.experts.begin(), choice.experts.end()).size(), 4);
  EXPECT_TRUE(std::isnan(choice.weights[0]));
}

}  // namespace
}  // namespace abyssal
