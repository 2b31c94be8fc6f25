#include "model/attention/rope.h"

#include <gtest/gtest.h>

#include <cmath>

#include "checkpoint/json.h"
#include "model/attention/mla/workspace.h"
#include "model/shapes.h"

namespace abyssal {
namespace {

// The config that the family's own defaults complete.
MlaConfig published(const std::string& name) {
  static MlaConfig seen;
  std::vector<Family> families = published_families();
  for (Family& family : families) {
    family.read_attention = [](const Fields& fields, const ModelConfig& model) {
      seen = read_mla_config(fields, model);
      return std::shared_ptr<const AttentionKind>();
    };
  }
  parse_config(shape_config({name, {}}), name, families);
  return seen;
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
  const MlaConfig config = published("deepseek-v3");
  const auto expands = [&](int cached, int rows) {
    return cheapest_form(config, {0, rows, cached, {}}) == Run::Form::kExpanded;
  };
  EXPECT_TRUE(expands(0, kMaxDecodeRows + 1));
  EXPECT_FALSE(expands(0, kMaxDecodeRows));
  EXPECT_FALSE(expands(100000, 170));
  EXPECT_TRUE(expands(100000, 171));
}

}  // namespace
}  // namespace abyssal
