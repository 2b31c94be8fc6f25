// From the router's logits to tiles of rows and back, with no trip to the host.
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/specs.h"

namespace abyssal::cuda {

// Operations::route, or with a table route_by_token.
struct Router {
  RouterSpec spec;
  Tensor logits;
  IndexTensor chosen;
  Tensor weights;
  Tensor bias = {};
  IndexTensor table = {};
  IndexTensor tokens = {};
};

// If `live_rows` is set, rows from that many on are padding and get kNoExpert.
void route(const Stream& stream, const Router& router, const int32_t* live_rows);

// It takes up to 16 bytes for each slot. The same launch stages `x` as `inputs`.
Grouping group_by_expert(const Stream& stream, Scratch& scratch, const Choices& chosen, Tensor x,
                         const Inputs& inputs);

void add_choices(const Stream& stream, const Mixture& mixture);

}  // namespace abyssal::cuda
