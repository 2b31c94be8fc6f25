#include "engine/draft_tuner.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace abyssal {
namespace {

// Verdicts fade, and the estimate returns to this hope. So drafts that failed get another try,
// about once in kMemorySteps.
constexpr double kHopedAcceptance = 0.8;
constexpr double kHopeWeight = 1;
constexpr double kMemorySteps = 128;
constexpr double kMemoryVerdicts = 24;
// One step in so many takes a draft more or less than the best, to keep their costs fresh.
constexpr int kProbePeriod = 32;
constexpr double kLeastCostRatio = 1.03;  // Noise can make a draft seem free.

}  // namespace

std::optional<double> DraftTuner::CostRatio::median() const {
  if (count_ < recent_.size()) return std::nullopt;
  auto sorted = recent_;
  std::ranges::sort(sorted);
  return sorted[sorted.size() / 2];
}

DraftTuner::CostRatio& DraftTuner::cost_ratio(int sequences, int place) {
  const size_t doublings = std::bit_width(static_cast<unsigned>(sequences) / 2);
  return cost_ratios_[std::min(doublings, cost_ratios_.size() - 1)][place];
}

// Whether the draft at that place adds more to a step's tokens than to its time.
std::optional<bool> DraftTuner::pays(int sequences, int place) {
  const std::optional<double> ratio = cost_ratio(sequences, place).median();
  if (!ratio) return std::nullopt;
  double without = 0;
  double reach = 1;  // The chance that all drafts so far stand.
  for (const auto [accepted, checked] : std::span(verdicts_).first(place + 1)) {
    without += reach;
    reach *= (accepted + kHopeWeight * kHopedAcceptance) / (checked + kHopeWeight);
  }
  return (without + reach) / without > std::max(*ratio, kLeastCostRatio);
}

int DraftTuner::choose(int sequences) {
  for (Verdicts& verdicts : verdicts_) {
    verdicts.accepted *= 1 - 1 / kMemorySteps;
    verdicts.checked *= 1 - 1 / kMemorySteps;
  }
  if (++steps_ % kProbePeriod == 0)
    return std::clamp(drafts_ + (steps_ / kProbePeriod % 2 == 1 ? 1 : -1), 0, kMaxDrafts);
  // It moves only from a count that it has timed, since that is what makes a sample. Where it
  // has too few, it goes back and forth.
  if (last_.drafts != drafts_ || last_.sequences == 0) return drafts_;
  if (drafts_ > 0 && !pays(sequences, drafts_ - 1).value_or(false)) return --drafts_;
  return drafts_ < kMaxDrafts && pays(sequences, drafts_).value_or(true) ? ++drafts_ : drafts_;
}

void DraftTuner::record_cost(int sequences, int drafts, double seconds) {
  if (sequences == last_.sequences && std::abs(drafts - last_.drafts) == 1) {
    cost_ratio(sequences, std::min(drafts, last_.drafts))
        .add(drafts > last_.drafts ? seconds / last_.seconds : last_.seconds / seconds);
  }
  last_ = {sequences, drafts, seconds};
}

void DraftTuner::record_verdict(int place, bool accepted) {
  Verdicts& verdicts = verdicts_[place];
  verdicts.accepted += (accepted ? 1 : 0) - verdicts.accepted / kMemoryVerdicts;
  verdicts.checked += 1 - verdicts.checked / kMemoryVerdicts;
}

}  // namespace abyssal
