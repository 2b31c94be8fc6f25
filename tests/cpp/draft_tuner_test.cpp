#include "engine/draft_tuner.h"

#include <gtest/gtest.h>

#include <random>

namespace abyssal {
namespace {

// A model on a machine: each draft stands with one chance, and adds one share to a step's cost.
struct World {
  double acceptance;
  double row_cost;
  double drafting_cost = 0;  // 0: the drafts are looked up.
  double growth = 0;         // Of every cost, with each step.
  int block = 0;             // If not 0, one pass makes up to so many drafts.

  int passes(int drafts) const { return block > 0 ? std::min(drafts, 1) : drafts; }

  double tokens(int drafts) const { return drafts == 0 ? 1 : 1 + acceptance * tokens(drafts - 1); }

  double best_rate() const {
    double best = 0;
    const int most = block > 0 ? block : drafting_cost > 0 ? kMaxMtpDrafts : kMaxLookups;
    for (int drafts = 0; drafts <= most; ++drafts)
      best =
          std::max(best, tokens(drafts) / (1 + row_cost * drafts + drafting_cost * passes(drafts)));
    return best;
  }
};

// The tuner's speed as a share of the best fixed choice's. Timings are noisy, and some are far off.
double share_of_best(DraftTuner& tuner, const World& world, int sequences = 1, int steps = 1000) {
  std::mt19937 generator(1);
  const auto unit = [&] { return static_cast<double>(generator()) / 0x1p32; };
  const std::vector<double> chances(kMaxLookups, world.acceptance);
  const bool has_layer = world.drafting_cost > 0;
  double tokens = 0;
  double work = 0;
  for (int step = 0, drafts = 0; step < steps; ++step) {
    const auto timed = [&](double cost) {
      const double noise = step == 0 || unit() < 0.02 ? 5 : 0.9 + 0.2 * unit();
      return cost * noise * (1 + world.growth * step);
    };
    tokens += world.tokens(drafts);
    work += 1 + world.row_cost * drafts;
    tuner.record_step(sequences, drafts, timed(1 + world.row_cost * drafts));

    tuner.prepare(sequences);
    drafts = (has_layer ? tuner.choose_from_layer() : tuner.choose(chances)).drafts;
    const int made = has_layer ? std::max(drafts, tuner.lacks_verdicts() ? 1 : 0) : 0;
    work += world.passes(made) * world.drafting_cost;
    if (made > 0) tuner.record_drafting(made, timed(world.passes(made) * world.drafting_cost));
    for (int place = 0, standing = 1; place < made && standing == 1; ++place) {
      standing = unit() < world.acceptance ? 1 : 0;
      tuner.record_verdict(place, standing == 1);
    }
  }
  return tokens / work / world.best_rate();
}

TEST(DraftTuner, ComesCloseToTheBestFixedChoice) {
  for (const double acceptance : {0.0, 0.3, 0.6, 0.85, 1.0}) {
    for (const double row_cost : {0.04, 0.25, 0.5, 1.0}) {
      for (const double drafting_cost : {0.0, 0.01, 0.2}) {
        for (const double growth : {0.0, 0.01}) {
          DraftTuner tuner;
          EXPECT_GT(share_of_best(tuner, {acceptance, row_cost, drafting_cost, growth}), 0.93)
              << acceptance << " " << row_cost << " " << drafting_cost << " " << growth;
        }
      }
    }
  }
}

TEST(DraftTuner, PaysForABlockOnlyOnce) {
  for (const double acceptance : {0.0, 0.6, 0.85, 1.0}) {
    for (const double row_cost : {0.04, 0.25, 0.5}) {
      for (const double drafting_cost : {0.1, 0.4}) {
        DraftTuner tuner(5, true);
        EXPECT_GT(share_of_best(tuner, {acceptance, row_cost, drafting_cost, 0, 5}), 0.93)
            << acceptance << " " << row_cost << " " << drafting_cost;
      }
    }
  }
}

TEST(DraftTuner, DraftsThatNeverStandCostLittleFromTheStart) {
  for (const int steps : {128, 1000}) {
    DraftTuner tuner;
    EXPECT_GT(share_of_best(tuner, {0, 0.5, 0.3}, 1, steps), 0.98) << steps;
  }
}

TEST(DraftTuner, FollowsAChangeOfTextOrOfBatch) {
  DraftTuner tuner;
  for (const double acceptance : {0.95, 0.0, 0.95})
    EXPECT_GT(share_of_best(tuner, {acceptance, 0.3, 0.1}), 0.93) << acceptance;
  EXPECT_GT(share_of_best(tuner, {0.95, 1.4, 0.1}, 16), 0.93);
  EXPECT_GT(share_of_best(tuner, {0.95, 0.3, 0.1}), 0.93);
}

TEST(DraftTuner, SoonFindsThatACheapLayerIsRightAgain) {
  DraftTuner tuner;
  share_of_best(tuner, {0, 0.35, 0.06});
  EXPECT_GT(share_of_best(tuner, {0.88, 0.35, 0.06}, 1, 200), 0.93);
}

TEST(DraftTuner, LosesLittleWhereDraftsJustFailToPay) {
  DraftTuner tuner;
  EXPECT_GT(share_of_best(tuner, {0.89, 0.65, 0.25}), 0.97);
}

TEST(DraftTuner, FollowsAChangeOfCost) {
  DraftTuner tuner;
  for (const double row_cost : {0.1, 1.0, 0.1})
    EXPECT_GT(share_of_best(tuner, {0.8, row_cost}, 1, 3000), 0.93) << row_cost;
}

}  // namespace
}  // namespace abyssal
