#include "engine/draft_tuner.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace abyssal {
namespace {

// Verdicts fade, and the estimate returns to this hope. So drafts that failed get another try,
// about once in kMemorySteps.
constexpr double kHopedAcceptance = 0.8;
constexpr double kHopeWeight = 2;
constexpr double kMemorySteps = 64;
// One step in so many takes a draft more or less than the best, to keep their costs fresh.
constexpr int kProbePeriod = 32;

}  // namespace

DraftTuner::Costs& DraftTuner::costs_for(int sequences) {
  const size_t doublings = std::bit_width(static_cast<unsigned>(sequences) / 2);
  return costs_[std::min(doublings, costs_.size() - 1)];
}

int DraftTuner::best(const Costs& costs) const {
  int best = 0;
  double best_rate = 0;
  double tokens = 1;
  double reach = 1;  // The chance that all drafts so far stand.
  for (int drafts = 0;; ++drafts) {
    if (costs.seconds[drafts] == 0) return best == std::max(drafts - 1, 0) ? drafts : best;
    if (const double rate = tokens / costs.seconds[drafts]; rate > best_rate) {
      best = drafts;
      best_rate = rate;
    }
    if (drafts == kMaxDrafts) return best;
    const auto [accepted, checked] = verdicts_[drafts];
    reach *= (accepted + kHopeWeight * kHopedAcceptance) / (checked + kHopeWeight);
    tokens += reach;
  }
}

int DraftTuner::choose(int sequences) {
  for (Verdicts& verdicts : verdicts_) {
    verdicts.accepted *= 1 - 1 / kMemorySteps;
    verdicts.checked *= 1 - 1 / kMemorySteps;
  }
  const int drafts = best(costs_for(sequences));
  if (++steps_ % kProbePeriod != 0) return drafts;
  return std::clamp(drafts + (steps_ / kProbePeriod % 2 == 1 ? 1 : -1), 0, kMaxDrafts);
}

void DraftTuner::record_cost(int sequences, int drafts, double seconds) {
  Costs& costs = costs_for(sequences);
  double& cost = costs.seconds[drafts];
  const double measured = std::max(seconds / sequences, 1e-9);
  if (cost == 0) {
    cost = measured;
  } else if (drafts == costs.last_recorded) {
    // The context has grown or the machine is busier, which holds for every number of drafts.
    const double drift = std::pow(std::clamp(measured / cost, 0.25, 4.0), 0.25);
    for (double& each : costs.seconds) each *= drift;
  } else {
    // A disturbance only ever slows a step, so a quick one is believed sooner.
    cost = measured < cost ? std::lerp(cost, measured, 0.75)
                           : std::lerp(cost, std::min(measured, 1.5 * cost), 0.5);
  }
  costs.last_recorded = drafts;
}

void DraftTuner::record_verdict(int place, bool accepted) {
  verdicts_[place].accepted += accepted ? 1 : 0;
  verdicts_[place].checked += 1;
}

}  // namespace abyssal
