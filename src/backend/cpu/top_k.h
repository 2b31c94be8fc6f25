#pragma once

#include <cstdint>
#include <span>

namespace abyssal::cpu {

// Fills `out` with the positions of that many of the largest scores, in rising order of position.
// Ties go to the lowest positions. It is exact however close the scores are.
void top_k(std::span<const float> scores, std::span<int32_t> out);

// By falling score, in the same order of ties.
void sort_best_first(std::span<const float> scores, std::span<int32_t> positions);

}  // namespace abyssal::cpu
