#pragma once

#include "backend/operations.h"

namespace abyssal {

// The end of Operations::weigh_streams, for one row. `mix` comes in as the projection of the normed
// streams.
void finish_mix(const StreamWeights& weights, const StreamSpec& spec, std::span<float> mix);

}  // namespace abyssal
