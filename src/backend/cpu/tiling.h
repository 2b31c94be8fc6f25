// How products are cut into tasks. No cut changes a result.
#pragma once

#include <algorithm>

#include "backend/cpu/workers.h"

namespace abyssal::cpu {

// Enough that threads of uneven speed finish together, and few enough that weights stream well.
constexpr int kTasksPerThread = 8;
constexpr int kFewInputs = 16;  // Up to here, memory sets the pace of a product.

// How many tasks a product should have. A new stream of weights takes about a microsecond to get up
// to speed, which few inputs can't hide, so their tasks are longer.
inline int tasks_for(int inputs, int64_t weight_bytes, int threads) {
  constexpr int64_t kStreamedBytes = 1 << 20;
  const int64_t each =
      inputs > kFewInputs ? kTasksPerThread : weight_bytes / threads / kStreamedBytes;
  return threads * static_cast<int>(std::clamp<int64_t>(each, 2, kTasksPerThread));
}

// Whether that many equal tasks keep the threads busy for five sixths of the time.
inline bool fills_waves(int tasks, int threads) {
  return 6 * tasks >= 5 * round_up(tasks, threads);
}

// Share `index` of `count` things in `shares` nearly equal shares.
struct Share {
  Share(int count, int shares, int index)
      : begin(static_cast<int>(int64_t{count} * index / shares)),
        size(static_cast<int>(int64_t{count} * (index + 1) / shares) - begin) {}

  int begin;
  int size;
};

// Cuts [inputs] x [panels] into about `wanted` tiles, or more if they would be too big. Tiles take
// whole groups of panels, unless that would leave some of the `threads` without one.
class Tiling {
 public:
  Tiling() = default;
  Tiling(int inputs, int panels, int wanted, int threads = 1)
      : inputs_(inputs), panels_(panels), input_shares_(ceil_div(inputs, kTileInputs)) {
    // With many inputs, arithmetic sets the pace, and a kernel does as much for one panel as for
    // four.
    const int most_shares = ceil_div(inputs, kFewInputs);
    input_shares_ = std::clamp(ceil_div(threads, groups()), input_shares_, most_shares);
    while (inputs <= kFewInputs && group_ > 1 && groups() < threads) group_ /= 2;
    const int widest = kTileOutputs / (ceil_div(inputs, input_shares_) * kPanelRows * kPanelGroup);
    panel_shares_ =
        std::clamp(ceil_div(wanted, input_shares_), ceil_div(groups(), widest), groups());
    while (!fills_waves(tiles(), threads) && input_shares_ < most_shares) ++input_shares_;
  }

  int tiles() const { return input_shares_ * panel_shares_; }

  Tile tile(int index) const {
    const Share inputs(inputs_, input_shares_, index % input_shares_);
    const Share groups(this->groups(), panel_shares_, index / input_shares_);
    const int first_panel = groups.begin * group_;
    return {inputs.begin, inputs.size, first_panel,
            std::min(groups.size * group_, panels_ - first_panel)};
  }

 private:
  int groups() const { return ceil_div(panels_, group_); }

  int inputs_ = 0;
  int panels_ = 0;
  int group_ = kPanelGroup;
  int input_shares_ = 0;
  int panel_shares_ = 0;
};

}  // namespace abyssal::cpu
