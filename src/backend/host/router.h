#pragma once

#include <cstdint>
#include <span>

#include "backend/specs.h"

namespace abyssal {

constexpr int router_scratch_floats(int experts) { return 3 * experts; }

// Operations::route for one token. `scores` comes in as the router's logits, and `bias` may be
// null. Whatever the input, NaN included, the chosen experts are distinct and in range.
void route_row(const RouterSpec& spec, std::span<float> scores, const float* bias, float* scratch,
               std::span<int32_t> experts, float* weights);

// The same for experts that are already chosen.
void weigh_experts(const RouterSpec& spec, std::span<float> scores,
                   std::span<const int32_t> experts, float* weights);

}  // namespace abyssal
