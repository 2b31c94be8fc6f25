// Runs a call of FlashMLA's on a CPU, through Operations::attend, some rows of queries at a time.
#pragma once

#include "backend/host/host_cache.h"
#include "ops/operators.h"

namespace abyssal::ops {

constexpr int kValueWidth = 512;

// What one row of queries attends to: the first `count` positions in the pages, or of its
// selection.
struct Keys {
  std::span<const PageId> pages;
  int count = 0;
};

struct KeySource {
  std::function<Keys(int sequence, int index, int32_t* selection)> keys_of;
  // Holds the keys of the rows that were asked for since its last call.
  std::function<HostCache()> cache;
  int selection_width = 0;    // 0 is dense.
  int most_rows = INT32_MAX;  // Between two calls of `cache`.
};

// Takes a query's largest score and its log-sum-exp.
using ReportScores = std::function<void(int64_t row, int head, float largest, float log_sum)>;

void attend(Operators::Impl& state, const MlaCall& call, const KeySource& source,
            const ReportScores& report, const Array& out);

}  // namespace abyssal::ops
