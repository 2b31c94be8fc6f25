// From the router's logits to tiles of rows and back, with no trip to the host.
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/specs.h"

namespace abyssal::cuda {

constexpr int32_t kNoExpert = -1;

// Backend::route. If `live_rows` is set, rows from that many on are padding and get kNoExpert.
void route(const Stream& stream, Tensor logits, Tensor bias, const RouterSpec& spec,
           const int32_t* live_rows, IndexTensor chosen, Tensor weights);

// It takes up to 16 bytes for each choice.
Grouping group_by_expert(const Stream& stream, Scratch& scratch, IndexTensor chosen, int experts);

// out[row] = the weighted sum of terms[row, slot], added to what it held if `onto`.
void add_choices(const Stream& stream, Tensor terms, IndexTensor chosen, Tensor weights, bool onto,
                 Tensor out);

}  // namespace abyssal::cuda
