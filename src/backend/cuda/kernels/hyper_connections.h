// The operations on a residual of several streams, with the contracts of operations.h.
#pragma once

#include "backend/cuda/runtime.h"
#include "backend/operations.h"

namespace abyssal::cuda {

int64_t mix_scratch_bytes(const Limits& limits);

void weigh_streams(const Stream& stream, Scratch scratch, Tensor streams,
                   const StreamWeights& weights, const StreamSpec& spec, Tensor mix);
void read_streams(const Stream& stream, Tensor streams, Tensor mix, Tensor out);
void write_streams(const Stream& stream, Tensor branch, Tensor mix, Tensor streams);
void recall(const Stream& stream, Tensor memory, Tensor weights, float epsilon, Tensor streams);

}  // namespace abyssal::cuda
