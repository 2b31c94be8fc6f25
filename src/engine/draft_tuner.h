#pragma once

#include <array>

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
  // Of one sequence's step by its number of drafts, or 0 until measured.
  struct Costs {
    std::array<double, kMaxDrafts + 1> seconds{};
    int last_recorded = -1;
  };

  struct Verdicts {
    double accepted = 0;
    double checked = 0;
  };

  Costs& costs_for(int sequences);
  int best(const Costs& costs) const;

  std::array<Costs, 8> costs_;  // For 1, 2 to 3, 4 to 7 sequences, and so on.
  std::array<Verdicts, kMaxDrafts> verdicts_;
  int64_t steps_ = 0;
};

}  // namespace abyssal
