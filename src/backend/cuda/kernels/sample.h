#pragma once

#include "backend/cuda/runtime.h"
#include "backend/specs.h"
#include "core/tensor.h"

namespace abyssal::cuda {

// Operations::sample, with `draws` and `tokens` on the device.
void sample(const Stream& stream, Tensor logits, const SamplingParams* draws, int32_t* tokens);

}  // namespace abyssal::cuda
