#pragma once

namespace abyssal {

// How often recent drafts of some kind have stood.
class Odds {
 public:
  void record(bool stood) {
    fade(kMemory);
    stood_ += stood ? 1 : 0;
    checked_ += 1;
  }

  // After about `calls` of these, a verdict has lost most of its weight.
  void fade(double calls) {
    stood_ *= 1 - 1 / calls;
    checked_ *= 1 - 1 / calls;
  }

  // What is `expected` counts as one verdict.
  double chance(double expected) const { return (stood_ + expected) / (checked_ + 1); }
  double verdicts() const { return checked_; }

 private:
  static constexpr double kMemory = 32;

  double stood_ = 0;
  double checked_ = 0;
};

}  // namespace abyssal
