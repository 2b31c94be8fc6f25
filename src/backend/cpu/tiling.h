// How products are cut into tasks. No cut changes a result.
#pragma once

#include <algorithm>

#include "backend/cpu/workers.h"

namespace abyssal::cpu {

// Enough that threads of uneven speed finish together, and few enough that weights stream well.
constexpr int kTasksPerThread = 8;

// Share `index` of `count` things in `shares` nearly equal shares.
struct Share {
  Share(int count, int shares, int index)
      : begin(static_cast<int>(int64_t{count} * index / shares)),
        size(static_cast<int>(int64_t{count} * (index + 1) / shares) - begin) {}

  int begin;
  int size;
};

// Cuts [inputs] x [panels] into about `wanted` tiles, or more if they would be too big.
class Tiling {
 public:
  Tiling() = default;
  Tiling(int inputs, int panels, int wanted)
      : inputs_(inputs), panels_(panels), input_shares_(ceil_div(inputs, kTileInputs)) {
    const int widest = kTileOutputs / (ceil_div(inputs, input_shares_) * kPanelRows * kPanelGroup);
    panel_shares_ =
        std::clamp(ceil_div(wanted, input_shares_), ceil_div(groups(), widest), groups());
  }

  int tiles() const { return input_shares_ * panel_shares_; }

  Tile tile(int index) const {
    const Share inputs(inputs_, input_shares_, index % input_shares_);
    const Share groups(this->groups(), panel_shares_, index / input_shares_);
    const int first_panel = groups.begin * kPanelGroup;
    return {inputs.begin, inputs.size, first_panel,
            std::min(groups.size * kPanelGroup, panels_ - first_panel)};
  }

 private:
  int groups() const { return ceil_div(panels_, kPanelGroup); }

  int inputs_ = 0;
  int panels_ = 0;
  int input_shares_ = 0;
  int panel_shares_ = 0;
};

}  // namespace abyssal::cpu
