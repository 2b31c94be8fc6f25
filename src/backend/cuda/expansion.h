// MLA for prompts: keys and values are expanded into scratch, a few heads at a time, and attended
// to as GQA's are. All of a sequence is expanded at once, so no partial results have to be merged.
#pragma once

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/product.h"
#include "backend/specs.h"

namespace abyssal::cuda {

// Besides attention's own.
int64_t expansion_scratch_bytes(const Limits& limits);

// `latent` has the rows of one sequence of `length` tokens, and the latent cache.
void attend_expanded(const Stream& stream, Scratch scratch, const Limits& limits,
                     const Attention& latent, int length, const Weights& key_up,
                     const Weights& value_up);

}  // namespace abyssal::cuda
