#pragma once

#include <span>

#include "core/tensor.h"

namespace abyssal {

// All that the model knows of other ranks. Every rank makes the same calls, in order with the
// operations of its back end. This base is for a rank that is alone, and has nothing to do.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Replaces a contiguous tensor with its sum over the ranks.
  virtual void all_reduce(Tensor /*x*/) {}
  // Rank r has filled the columns from cuts[r] to cuts[r + 1]. Gives rank 0 all of them.
  virtual void gather(Tensor /*x*/, std::span<const int> /*cuts*/) {}
  // Waits for calls that a device has only queued, in a way that a lost rank can't make endless.
  virtual void finish() {}
};

}  // namespace abyssal
