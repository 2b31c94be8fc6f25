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
  if (const int later = key - problem.window_keys(); later >= 0)
    return problem.selection.width > 0 ? problem.selection.at(row)[later] : later;
  const Window& window = problem.window;
  const Row& own = window.rows.data[row];
  if (key >= own.keys - own.first_key) return -1;
  return window.selection.width > 0 ? window.selection.at(row)[key] : own.first_key + key;
}

__device__ inline const Pages& pages_of(const Attention& problem, int key) {
  return key < problem.window_keys() ? problem.window.pages : problem.cache.pages;
}

__device__ inline Slot slot_of(const Attention& problem, int row, int key, int position) {
  if (position < 0) return {};
  const Rows& rows = key < problem.window_keys() ? problem.window.rows : problem.rows;
  return pages_of(problem, key).find(rows.tables, rows.data[row].table, position);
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
