#pragma once

#include <string>
#include <vector>

#include "abyssal/options.h"

namespace abyssal {

struct CheckResult {
  std::string kernels;    ///< The instruction set, or such as "cuda sm90".
  std::string operation;  ///< Such as "linear q4".
  int cases = 0;
  double error = 0;  ///< The worst row's relative L2 distance from the reference; infinite for NaN.
  double tolerance = 0;

  bool passed() const { return error <= tolerance; }
};

/// Holds every operation of `options.device` to the scalar reference: on a GPU, on each instruction
/// set that this CPU has, or on the one that `options.isa` or ABYSSAL_ISA forces.
std::vector<CheckResult> check_device(const Options& options = {}, const Progress& progress = {});

}  // namespace abyssal
