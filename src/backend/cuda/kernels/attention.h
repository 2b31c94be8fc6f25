// Groups of query heads over shared records, dense or through a list: MLA and GQA, decode and
// prefill.
#pragma once

#include "backend/cuda/kernels/caches.h"
#include "backend/cuda/kernels/plan_cache.h"

namespace abyssal::cuda {

constexpr int kAttendedKeys = 32;  // In a tile, so that each lane of a warp finds one.

// Each query's largest score and log-sum-exp, where the pointer is set. Rows go in runs of `run`,
// and the place of one is run index * run_stride + head * head_stride + its place in the run.
struct MaxAndLse {
  float* largest = nullptr;
  float* log_sum = nullptr;
  int run = 1;
  int64_t run_stride = 0;
  int64_t head_stride = 0;
};

// Keys that come before the cache's in a row's softmax, from records of the same layout. They are
// those from the row's first key on, or the entries of its list that have those numbers.
struct Window {
  Pages pages;
  Rows rows;
  int width = 0;  // The most that a row has.
  IndexTensor selection = {};
};

struct Attention {
  Records cache;
  Rows rows;
  int heads = 0;
  Operand first;  // The queries, in two parts.
  Operand second;
  Operand out;  // It may be `first`. A row without keys gets zeros.
  float scale = 1;
  // If not empty, a row's keys are the positions that the start of its list names. A negative one
  // is a hole.
  IndexTensor selection = {};
  const float* sinks = nullptr;  // For each head, a score that has no value.
  MaxAndLse max_and_lse = {};
  Window window = {};
  PlanCache* plans = nullptr;  // The host's.

  // A row's keys are numbered through both. The window's are whole tiles, filled up with holes.
  constexpr int window_keys() const { return round_up(window.width, kAttendedKeys); }
  constexpr int most_cache_keys() const {
    return cache.pages.count == 0 ? 0 : selection.width > 0 ? selection.width : INT32_MAX;
  }
};

int64_t attention_scratch_bytes(const Card& device, int rows);

// Unless the cache is float32, queries and records are rounded to 16 bits: FP16 for such a cache
// or such queries, and otherwise BF16. On the tensor cores, so are the softmax's weights.
void attend(const Stream& stream, Scratch scratch, const Attention& attention);

// In float32 on the ordinary cores, for the exact mode and for widths that no tile fits.
void attend_plainly(const Stream& stream, const Attention& attention);

}  // namespace abyssal::cuda
