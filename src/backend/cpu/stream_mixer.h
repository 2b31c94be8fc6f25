#pragma once

#include "backend/cpu/workers.h"
#include "backend/operations.h"

namespace abyssal::cpu {

// The operations of hyper-connections.
class StreamMixer {
 public:
  explicit StreamMixer(const Workers& workers) : workers_(workers) {}

  static int64_t scratch_bytes(const Limits& limits);
  void reserve(const Limits& limits) { sums_ = Mapping(scratch_bytes(limits)); }

  // A row is always summed in the same slices, so that threads can share the one row of a decode
  // step, and its result doesn't depend on whether they do.
  void weigh(Tensor streams, const StreamWeights& weights, const StreamSpec& spec,
             Tensor mix) const;
  void read(Tensor streams, Tensor mix, Tensor out) const;
  void write(Tensor branch, Tensor mix, Tensor streams) const;

 private:
  const Workers& workers_;
  Mapping sums_;  // [rows][slices][the mix, and the sum of squares]
};

}  // namespace abyssal::cpu
