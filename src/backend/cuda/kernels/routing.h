// From the router's logits to tiles of rows and back, with no trip to the host.
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/specs.h"

namespace abyssal::cuda {

constexpr int32_t kNoExpert = -1;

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

// The router's choices, as one who holds `count` experts from `first` on sees them.
struct Choices {
  IndexTensor experts;
  int first = 0;
  int count = 0;

  // Its index among those that are held, or kNoExpert.
  __device__ int at(int row, int slot) const {
    const int index = experts.at(row)[slot] - first;
    return experts.at(row)[slot] != kNoExpert && index >= 0 && index < count ? index : kNoExpert;
  }
};

// It takes up to 16 bytes for each choice.
Grouping group_by_expert(const Stream& stream, Scratch& scratch, const Choices& chosen);

// out[row] = the weighted sum of terms[row, slot], added to what it held if `onto`.
void add_choices(const Stream& stream, Tensor terms, const Choices& chosen, Tensor weights,
                 bool onto, Tensor out);

}  // namespace abyssal::cuda
