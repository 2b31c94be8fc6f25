#include "model/rope.h"

#include <gtest/gtest.h>

#include <cmath>

#include "checkpoint/shapes.h"
#include "model/mla.h"

namespace abyssal {
namespace {

ModelConfig published(const std::string& name) {
  return parse_config(shape_config({name, {}}), name);
}

TEST(Rope, YarnScalesTheSoftmaxAsPublished) {
  EXPECT_NEAR(published("deepseek-v2-lite").rope.score_factor, 1.589626, 1e-6);
  EXPECT_NEAR(published("deepseek-v3").rope.score_factor, 1.873854, 1e-6);
  EXPECT_EQ(published("deepseek-v3").rope.amplitude, 1);
  EXPECT_EQ(published("glm-4.7-flash").rope.score_factor, 1);
}

TEST(Rope, YarnBlendsBetweenPairs10And23) {
  std::vector<float> angles(64);
  Rope(published("deepseek-v3").rope).angles(1, angles.data());
  for (int pair = 0; pair < 32; ++pair) {
    const double slowed = std::clamp((pair - 10) / 13.0, 0.0, 1.0);
    const double expected = std::pow(1e4, -pair / 32.0) * (1 - slowed + slowed / 40);
    EXPECT_NEAR(std::atan2(angles[32 + pair], angles[pair]) / expected, 1, 1e-6) << pair;
  }
}

TEST(Mla, ExpandsFreshPromptsAndLongChunksOnly) {
  const LatentAttentionConfig config = *published("deepseek-v3").latent();
  const auto expands = [&](int cached, int rows) {
    return expansion_is_cheaper(config, {0, rows, cached, {}});
  };
  EXPECT_TRUE(expands(0, kMaxDecodeRows + 1));
  EXPECT_FALSE(expands(0, kMaxDecodeRows));
  EXPECT_FALSE(expands(100000, 170));
  EXPECT_TRUE(expands(100000, 171));
}

}  // namespace
}  // namespace abyssal
