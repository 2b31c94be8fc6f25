// What all attention kernels do alike. Their scores are in base 2.
#pragma once

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {

constexpr float kLog2E = 1.44269504F;

__device__ inline float query_at(const Attention& problem, int row, int head, int column) {
  const int later = column - problem.first.width;
  if (later < 0) return problem.first.get(row, head, column);
  return later < problem.second.width ? problem.second.get(row, head, later) : 0;
}

// The position of a row's key number `key`, or -1 from `end` on.
__device__ inline int position_of(const Attention& problem, int row, int key, int end) {
  if (key >= end) return -1;
  return problem.selection.width > 0 ? problem.selection.at(row)[key] : key;
}

// One query's softmax so far: `total` is the sum of 2^(score - largest).
struct Softmax {
  float largest = -INFINITY;
  float total = 0;

  // Makes room for a score, and returns the factor by which all earlier sums shrink.
  __device__ float raise_to(float score) {
    const float before = largest;
    largest = fmaxf(largest, score);
    const float factor = weight_of(before);
    total *= factor;
    return factor;
  }

  __device__ float weight_of(float score) const {
    return ptx::exp2(score - (largest == -INFINITY ? 0 : largest));
  }

  // Returns the factor that makes results of the weighted sums. One thread `reports`.
  __device__ float finish(const Attention& problem, int row, int head, bool reports) const {
    const float log_sum = total == 0 ? INFINITY : (largest + log2f(total)) / kLog2E;
    const MaxAndLse& out = problem.max_and_lse;
    const int64_t place = row / out.run * out.run_stride + head * out.head_stride + row % out.run;
    if (reports && out.largest != nullptr) out.largest[place] = largest / kLog2E;
    if (reports && out.log_sum != nullptr) out.log_sum[place] = log_sum;
    if (total == 0) return 0;
    const float drained = problem.sinks != nullptr ? expf(problem.sinks[head] - log_sum) : 0;
    return 1 / (total * (1 + drained));
  }
};

}  // namespace abyssal::cuda
