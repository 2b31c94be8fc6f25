// The part of a model that one of several ranks holds, by tensor or expert parallelism.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/numbers.h"
#include "formats/panels.h"

namespace abyssal {

struct Range {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
  bool contains(int index) const { return index >= first && index < end(); }
  Range times(int factor) const { return {first * factor, count * factor}; }
  bool operator==(const Range&) const = default;
};

struct Shard {
  int rank = 0;
  int ranks = 1;
  bool whole_experts = false;  // Some routed experts, and not a slice of each.

  // Its share of `size` things, in whole runs of `run`. Rank 0 never has fewer runs than another.
  Range of_count(int size, int run = 1) const {
    const int runs = ceil_div(size, run);
    const auto start = [&](int index) {
      return std::min(size, run * (runs / ranks * index + std::min(index, runs % ranks)));
    };
    return {start(rank), start(rank + 1) - start(rank)};
  }

  // Cut between blocks of weights, if there are enough to go round.
  Range of_width(int size) const {
    return of_count(size, size >= kBlockColumns * ranks ? kBlockColumns : 1);
  }

  Range of_experts(int count) const { return whole_experts ? of_count(count) : Range{0, count}; }
};

}  // namespace abyssal
