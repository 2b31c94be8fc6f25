#include <cmath>

#include "check/cases.h"
#include "core/random.h"

namespace abyssal::check {
namespace {

// Logits in steps of a quarter, so that every cut falls among ties. The last row is damaged.
Case sample(int vocab) {
  return [=](Backend& backend) {
    std::vector<SamplingParams> draws = {{}};
    for (const SamplingParams draw :
         {SamplingParams{1}, SamplingParams{0.5F, 7}, SamplingParams{2, 0, 0.6F},
          SamplingParams{1, 0, 1, 0.3F}, SamplingParams{3, 40, 0.9F, 0.05F}, SamplingParams{1, 1},
          SamplingParams{1, 0, 0}, SamplingParams{1e-6F}}) {
      for (int i = 0; i < 3; ++i) draws.emplace_back(draw).point = random_unit(0, draws.size());
    }
    const auto rows = static_cast<int>(draws.size());
    std::vector<float> logits(int64_t{rows} * vocab);
    fill_random(1, 1, logits.data(), std::ssize(logits));
    for (float& logit : logits) logit = std::round(48 * std::pow(logit, 15.0F)) / 4;
    logits.back() = NAN;

    Operands make(backend);
    std::vector<Token> tokens(rows);
    backend.sample(make.contiguous(rows, logits), draws, tokens);
    return Outcome{{tokens.begin(), tokens.end()}, 1};
  };
}

}  // namespace

void add_sampling_operations(std::vector<Operation>& operations) {
  operations.push_back({"sample", 0, {sample(50), sample(700), sample(9000)}, true, {0}});
  operations.back().needs = optional_operation::kSample;
}

}  // namespace abyssal::check
