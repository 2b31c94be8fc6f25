#pragma once

#include <array>
#include <span>

#include "engine/odds.h"
#include "load/settings.h"

namespace abyssal {

// Finds the number of drafts that gives the most tokens a second, from what recent steps cost and
// how likely the drafts are to stand. Its choice changes speed, and never a token.
class DraftTuner {
 public:
  struct Choice {
    int drafts = 0;
    double gain = 1;  // In speed.
  };

  // For a draft layer that makes up to so many: each in a pass of its own, or all `at_once`.
  explicit DraftTuner(int most_drafts = kMaxMtpDrafts, bool at_once = false)
      : most_drafts_(most_drafts), at_once_(at_once) {}

  // Comes before the choices for a step of that many sequences.
  void prepare(int sequences);
  // Of drafts that cost nothing to make, given the chance of each if its forerunners stand.
  Choice choose(std::span<const double> chances) const;
  Choice choose_from_layer() const;
  // Whether the draft layer should guess once even so. The next token judges that without a row.
  bool lacks_verdicts() const;

  // A step in which the sequences checked so many `drafts` each, on average.
  void record_step(int sequences, double drafts, double seconds);
  // The draft layer's making of so many, after that step.
  void record_drafting(int drafts, double seconds);
  // A draft of the layer's at `place`, from 0, whose forerunners stood.
  void record_verdict(int place, bool stood);

 private:
  // As a share of a step without drafts: the median of the last few samples.
  class Cost {
   public:
    void add(double sample) { recent_[count_++ % recent_.size()] = sample; }
    double share() const;
    bool is_settled() const { return count_ >= recent_.size(); }

   private:
    std::array<double, 7> recent_{};
    size_t count_ = 0;
  };

  struct Costs {
    // Of one more row for each sequence. It is measured between neighbouring steps, so neither a
    // growing context nor a busier machine distorts it.
    Cost row;
    Cost drafting;   // Of one pass.
    double age = 0;  // Rows since the last sample of `row`.
  };

  struct Step {
    int sequences = 0;
    double drafts = 0;
    double seconds = 0;
  };

  Costs& costs_of(int sequences);

  int most_drafts_;
  bool at_once_;
  std::array<Costs, 8> costs_;  // For 1, 2 to 3, 4 to 7 sequences, and so on.
  std::array<Odds, kMaxDrafts> odds_;
  bool last_stood_ = false;  // Of the layer's first drafts.
  Step last_;
  double row_cost_ = 0;         // These are for the step to come.
  double likely_row_cost_ = 0;  // Without doubts.
  double drafting_cost_ = 0;
};

}  // namespace abyssal
