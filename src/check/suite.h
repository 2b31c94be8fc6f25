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
  // For one that rounds attention's operands, and so also its weights, to 16 bits.
  std::optional<double> attention_tolerance = {};
  std::vector<size_t> quick_gpu_cases = {};  // What else it takes to reach a GPU's kernels.
  // For one whose products give BF16, which the reference's don't.
  std::optional<double> whole_bf16_tolerance = {};
  WeightFormat weights = WeightFormat::kF32;
  std::string_view needs = {};  // An optional operation.

  bool applies_to(const Backend& backend) const {
    const Capabilities& capabilities = backend.capabilities();
    return capabilities.multiplies(weights) && (needs.empty() || capabilities.has(needs));
  }

  double tolerance_for(const Backend& backend) const {
    const Rounding& rounding = backend.capabilities().rounding;
    if (rounding.whole_products) return whole_bf16_tolerance.value_or(tolerance);
    if (rounding.attention && attention_tolerance) return *attention_tolerance;
    return rounding.products ? bf16_tolerance.value_or(tolerance) : tolerance;
  }
};

std::vector<Operation> operations();

// Readies a back end for every case.
void reserve(Backend& backend);

// The worst row's relative L2 error. NaN and infinity must be where the reference has them.
double distance(const Outcome& expected, const Outcome& actual);

// One result for each back end that has its own code for the operation.
std::vector<CheckResult> run(const Operation& operation, std::vector<Backend*> backends,
                             int threads);

// Runs the quick cases, which takes some hundredths of a second for a CPU's, and names the first
// operation that fails.
std::optional<std::string> fails_quick_cases(Backend& backend);

}  // namespace abyssal::check
