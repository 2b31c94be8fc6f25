// One suite that holds any back end to the scalar reference.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "abyssal/check.h"
#include "backend/backend.h"

namespace abyssal::check {

// The rows of a result, with whatever lay around them.
struct Outcome {
  std::vector<float> values;
  int width = 0;
};

// Runs one seeded problem on a back end. Outputs and unused cache start as NaN.
using Case = std::function<Outcome(Backend&)>;

struct Operation {
  std::string name;
  double tolerance;
  std::vector<Case> cases;
  // The reference and the CPU back end run the same code for it, so comparing them would show
  // nothing.
  bool common_to_hosts = false;
  std::vector<size_t> quick_cases = {};  // Small ones that together reach every kernel.
  // For a back end that rounds inputs to BF16, if the operation feeds one product into another.
  std::optional<double> bf16_tolerance = {};

  double tolerance_for(const Backend& backend) const {
    return backend.rounds_to_bf16() ? bf16_tolerance.value_or(tolerance) : tolerance;
  }
};

std::vector<Operation> operations();

// Readies a back end for every case.
void reserve(Backend& backend);

// The worst row's relative L2 error. NaN must be exactly where the reference left it.
double distance(const Outcome& expected, const Outcome& actual);

// One result for each back end that has its own code for the operation.
std::vector<CheckResult> run(const Operation& operation, std::vector<Backend*> backends,
                             int threads);

// Runs the quick cases, which takes some hundredths of a second.
bool passes_quick_cases(Backend& backend);

}  // namespace abyssal::check
