#pragma once

#include <cstdint>
#include <span>

namespace abyssal::cpu {

// Fills `out` with the positions of that many of the largest scores, in rising order of position.
// Ties go to the lowest positions. It is exact however close the scores are, and overwrites them.
void top_k(std::span<float> scores, std::span<int32_t> out);

}  // namespace abyssal::cpu
