#include "engine/draft_tuner.h"

#include <gtest/gtest.h>

#include <random>

namespace abyssal {
namespace {

// A model on a machine: each draft stands with one chance, and adds one share to a step's cost.
struct World {
  double acceptance;
  double draft_cost;
  double growth = 0;  // Of every cost, with each step.

  double rate(int drafts) const {
    double tokens = 0;
    for (int i = 0; i <= drafts; ++i) tokens += std::pow(acceptance, i);
    return tokens / (1 + draft_cost * drafts);
  }
};

// The tuner's speed as a share of the best fixed choice's. Timings are noisy, and some are far off.
double share_of_best(DraftTuner& tuner, const World& world, int sequences = 1) {
  std::mt19937 generator(1);
  const auto unit = [&] { return static_cast<double>(generator()) / 0x1p32; };
  double tokens = 0;
  double work = 0;
  for (int step = 0; step < 1000; ++step) {
    const int drafts = tuner.choose(sequences);
    const double cost = 1 + world.draft_cost * drafts;
    for (int place = 0, standing = 1; place < drafts && standing == 1; ++place) {
      standing = unit() < world.acceptance ? 1 : 0;
      tuner.record_verdict(place, standing == 1);
    }
    const double noise = step == 0 || unit() < 0.02 ? 5 : 0.9 + 0.2 * unit();
    tuner.record_cost(sequences, drafts, cost * noise * (1 + world.growth * step));
    tokens += world.rate(drafts) * cost;
    work += cost;
  }
  return tokens / work / std::max({world.rate(0), world.rate(1), world.rate(2), world.rate(3)});
}

TEST(DraftTuner, ComesCloseToTheBestFixedChoice) {
  for (const double acceptance : {0.0, 0.3, 0.6, 0.85, 1.0}) {
    for (const double draft_cost : {0.05, 0.3, 0.6, 1.2}) {
      for (const double growth : {0.0, 0.01}) {
        DraftTuner tuner;
        EXPECT_GT(share_of_best(tuner, {acceptance, draft_cost, growth}), 0.93)
            << acceptance << " " << draft_cost << " " << growth;
      }
    }
  }
}

TEST(DraftTuner, FollowsAChangeOfTextOrOfBatch) {
  DraftTuner tuner;
  for (const double acceptance : {0.95, 0.0, 0.95})
    EXPECT_GT(share_of_best(tuner, {acceptance, 0.4}), 0.93) << acceptance;
  EXPECT_GT(share_of_best(tuner, {0.95, 1.5}, 16), 0.93);
  EXPECT_GT(share_of_best(tuner, {0.95, 0.4}), 0.93);
}

}  // namespace
}  // namespace abyssal
