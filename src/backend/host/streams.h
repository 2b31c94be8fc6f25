// Hyper-connections for one row, but for the projection. See StreamSpec.
#pragma once

#include "backend/operations.h"

namespace abyssal {

// `mix` comes in as the projection of the normed streams.
void finish_mix(const StreamWeights& weights, const StreamSpec& spec, std::span<float> mix);

// `streams` is [count][width].
void read_stream_row(const float* streams, int count, int width, const float* mix, float* out);
void write_stream_row(const float* branch, int count, int width, const float* mix, float* streams);

}  // namespace abyssal
