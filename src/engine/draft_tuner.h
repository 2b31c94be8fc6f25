#pragma once

#include <array>
#include <optional>

#include "engine/drafter.h"

namespace abyssal {

// Finds the number of drafts that gives the most tokens a second, from what recent steps cost and
// how many of their drafts stood. Its choice changes speed, and never a token.
class DraftTuner {
 public:
  int choose(int sequences);

  // A step in which every sequence had `drafts`, with the time it took to make and to check them.
  void record_cost(int sequences, int drafts, double seconds);
  // A draft at `place`, from 0, whose forerunners stood.
  void record_verdict(int place, bool accepted);

 private:
  // How many times longer a step takes with one draft more. It is measured between neighbouring
  // steps, so neither a growing context nor a busier machine distorts it.
  class CostRatio {
   public:
    void add(double sample) { recent_[count_++ % recent_.size()] = sample; }
    std::optional<double> median() const;  // None until there are enough samples.

   private:
    std::array<double, 5> recent_{};
    size_t count_ = 0;
  };

  struct Verdicts {
    double accepted = 0;
    double checked = 0;
  };

  struct Step {
    int sequences = 0;
    int drafts = 0;
    double seconds = 0;
  };

  CostRatio& cost_ratio(int sequences, int place);
  std::optional<bool> pays(int sequences, int place);

  // By place, for 1, 2 to 3, 4 to 7 sequences, and so on.
  std::array<std::array<CostRatio, kMaxDrafts>, 8> cost_ratios_;
  std::array<Verdicts, kMaxDrafts> verdicts_;
  Step last_;
  int drafts_ = 0;
  int64_t steps_ = 0;
};

}  // namespace abyssal
