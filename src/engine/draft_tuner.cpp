#include "engine/draft_tuner.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace abyssal {
namespace {

constexpr double kHopedAcceptance = 0.5;
constexpr double kUnmeasuredCost = 0.3;
constexpr double kLeastCost = 0.03;  // Noise can make a draft seem free.
constexpr double kMemorySteps = 96;  // Over which the layer's verdicts fade.
constexpr double kEnoughVerdicts = 12;
// While its drafts fail, it keeps as many as this share of the time buys, but only a few.
constexpr double kTimeForVerdicts = 0.005;
constexpr double kFewVerdicts = 4;
// A sequence's rows after which their cost is doubted, with few samples and with enough.
constexpr int kFirstDoubt = 12;
constexpr int kLaterDoubt = 128;

DraftTuner::Choice best_choice(std::span<const double> chances, double cost_of_each,
                               double cost_of_any = 0) {
  DraftTuner::Choice best;
  double reach = 1;  // The chance that all drafts so far stand.
  double tokens = 1;
  for (int drafts = 1; drafts <= std::ssize(chances); ++drafts) {
    tokens += reach *= chances[drafts - 1];
    const double gain = tokens / (1 + cost_of_any + cost_of_each * drafts);
    if (gain > best.gain) best = {drafts, gain};
  }
  return best;
}

}  // namespace

double DraftTuner::Cost::share() const {
  if (count_ < 3) return kUnmeasuredCost;  // One may be far off.
  auto sorted = recent_;
  const size_t count = std::min(count_, sorted.size());
  std::ranges::sort(std::span(sorted).first(count));
  return std::max(sorted[(count - 1) / 2], kLeastCost);
}

DraftTuner::Costs& DraftTuner::costs_of(int sequences) {
  const size_t doublings = std::bit_width(static_cast<unsigned>(sequences) / 2);
  return costs_[std::min(doublings, costs_.size() - 1)];
}

void DraftTuner::prepare(int sequences) {
  for (Odds& odds : odds_) odds.fade(kMemorySteps);
  Costs& costs = costs_of(sequences);
  row_cost_ = likely_row_cost_ = costs.row.share();
  drafting_cost_ = costs.drafting.share();
  // Only a change in the count of drafts makes a sample. So when the cost is old, drafts pause for
  // a step. If there are none, it is taken to be far lower, which starts any that might pay.
  costs.age += 1 + last_.drafts;
  if (costs.age > (costs.row.is_settled() ? kLaterDoubt : kFirstDoubt))
    row_cost_ = last_.drafts > 0 ? 1 : std::min(row_cost_, 1.0) / 3;
}

DraftTuner::Choice DraftTuner::choose(std::span<const double> chances) const {
  return best_choice(chances, row_cost_);
}

DraftTuner::Choice DraftTuner::choose_from_layer() const {
  std::array<double, kMaxDrafts> chances{};
  for (int place = 0; place < kMaxDrafts; ++place)
    chances[place] = odds_[place].chance(place == 0 ? kHopedAcceptance : chances[place - 1]);
  const std::span made = std::span(chances).first(most_drafts_);
  const Choice best = at_once_ ? best_choice(made, row_cost_, drafting_cost_)
                               : best_choice(made, row_cost_ + drafting_cost_);
  // A guess that is made anyway need only pay for its row.
  const bool pays = chances[0] > likely_row_cost_ && odds_[0].verdicts() > 0;
  return best.drafts == 0 && lacks_verdicts() && pays ? Choice{1} : best;
}

bool DraftTuner::lacks_verdicts() const {
  const double verdicts = odds_[0].verdicts();
  if (verdicts >= kEnoughVerdicts) return false;
  const double error = 0.5 / std::sqrt(verdicts + 1);  // By which bad luck may have misled it.
  const double hope = last_stood_ ? 1 : odds_[0].chance(kHopedAcceptance) + error;
  return hope > likely_row_cost_ + drafting_cost_ ||
         verdicts < std::min(kMemorySteps * kTimeForVerdicts / drafting_cost_, kFewVerdicts);
}

void DraftTuner::record_verdict(int place, bool stood) {
  odds_[place].record(stood);
  if (place == 0) last_stood_ = stood;
}

void DraftTuner::record_step(int sequences, double drafts, double seconds) {
  const double least_change = std::max({drafts, last_.drafts, 0.5}) / 2;  // Or noise would rule.
  if (sequences == last_.sequences && std::abs(drafts - last_.drafts) >= least_change) {
    // On the line through both steps, the time without drafts and that of each.
    const double each = (seconds - last_.seconds) / (drafts - last_.drafts);
    const double plain = seconds - each * drafts;
    Costs& costs = costs_of(sequences);
    costs.row.add(each < 2 * plain ? each / plain : 2);
    costs.age = 0;
  }
  last_ = {sequences, drafts, seconds};
}

void DraftTuner::record_drafting(int drafts, double seconds) {
  if (!at_once_) seconds /= drafts;
  Costs& costs = costs_of(last_.sequences);
  costs.drafting.add(seconds / last_.seconds * (1 + costs.row.share() * last_.drafts));
}

}  // namespace abyssal
