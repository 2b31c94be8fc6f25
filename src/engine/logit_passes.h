// The sampler's passes over a whole vocabulary, in loops that vectorise. Each gives the same bits
// on every processor.
#pragma once

#include <span>
#include <vector>

#include "abyssal/request.h"

namespace abyssal {

constexpr int kLogitBlock = 128;

// Gives the lowest float to every token whose bit is clear.
void rule_out(std::span<float> logits, std::span<const uint32_t> allowed);

// The largest of each block. The logits must be finite.
std::vector<float> block_peaks(std::span<const float> logits);

// exp((logit - best) / temperature), or zero where that is negligible.
std::vector<float> softmax_weights(std::span<const float> logits, float best, float temperature);

// The sum of those weights that reach `least`.
double total_from(std::span<const float> weights, float least);

// The token at which the running sum of those weights passes `share` of their total.
Token find_by_weight(std::span<const float> weights, float least, double share);

}  // namespace abyssal
