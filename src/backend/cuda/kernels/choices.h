// The router's choices, and the tiles of rows that products make of them.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstddef>

#include "core/tensor.h"

namespace abyssal::cuda {

constexpr int32_t kNoExpert = -1;
constexpr int kMlpMatrices = 3;

// For each expert, where its gate, up and down lie on the device. Null if it is not there.
using Directory = const std::byte* const*;

// As one who holds `count` experts from `first` on sees them.
struct Choices {
  IndexTensor experts;
  int first = 0;
  int count = 0;
  Directory directory = nullptr;
  bool with_shared = false;  // Every row has one more slot, for the expert with the index `count`.

  constexpr int slots() const { return experts.width + (with_shared ? 1 : 0); }

  // Its index among those that are held, or kNoExpert.
  __device__ int at(int row, int slot) const {
    if (slot == experts.width) return count;
    const int expert = experts.at(row)[slot];
    const int index = expert - first;
    if (expert == kNoExpert || index < 0 || index >= count) return kNoExpert;
    return directory[int64_t{index} * kMlpMatrices] != nullptr ? index : kNoExpert;
  }
};

// Some rows that go through one matrix.
struct RowTile {
  int32_t expert;
  int32_t first;  // In `order`.
  int32_t count;  // 0: the tile is spare.
};

// The choices of all rows, sorted by expert and cut into tiles. A choice's number is row * slots +
// slot, and is also its row of the result.
struct Grouping {
  const RowTile* tiles = nullptr;
  const int32_t* order = nullptr;
  int tile_count = 0;
  int tile_rows = 0;
  int experts = 0;  // In the directory.
};

// out[row] = the weighted sum of terms[row, slot], added to what it held if `onto`.
struct Mixture {
  Tensor terms;
  Choices chosen;
  Tensor weights;
  bool onto = false;
  Tensor out;

  __device__ void add_up(int row, int column) const {
    float sum = onto ? out.at(row)[column] : 0;
    if (chosen.with_shared) sum += terms.at(row, weights.width)[column];
    for (int slot = 0; slot < weights.width; ++slot) {
      const float next = fmaf(weights.at(row)[slot], terms.at(row, slot)[column], sum);
      sum = chosen.at(row, slot) != kNoExpert ? next : sum;
    }
    out.at(row)[column] = sum;
  }
};

}  // namespace abyssal::cuda
