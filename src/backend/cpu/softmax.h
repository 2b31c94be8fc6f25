#pragma once

#include <algorithm>

#include "backend/backend.h"
#include "backend/cpu/kernel_table.h"

namespace abyssal::cpu {

// Some rows of one segment times some heads, which read the same keys.
struct QuerySet {
  const Segment* segment = nullptr;
  int first_index = 0;  // In the segment.
  int rows = 0;
  int first_head = 0;
  int heads = 0;

  int size() const { return rows * heads; }
  int visible() const { return segment->cached + first_index + rows; }  // To its last row.
};

// The running softmax of a query set over the keys shown to it so far: a view of `state`, laid out
// in QueryBlocks. Query i is head i % heads of row i / heads.
class RunningSoftmax {
 public:
  static int64_t query_floats(int queries, int key_width);
  static int64_t state_floats(int queries, int value_width);

  // With `integers`, it takes only IntegerTiles, and without them only KeyTiles.
  RunningSoftmax(const FloatKernels& floats, const IntegerKernels* integers, const QuerySet& set,
                 int value_width, float* state)
      : floats_(floats), integers_(integers), set_(set), value_width_(value_width), state_(state) {}

  // `scratch` holds the queries until the last call of attend(). If `causal`, key i is the
  // sequence's token i, and a query sees none after its own.
  void start(const Queries& queries, bool causal, float* scratch);
  // Leaves its state as it is, and goes on with the same queries in a fresh one.
  void restart(float* state);

  void attend(const KeyTile& tile) const;
  void attend(IntegerTile tile) const;  // Leaves the next one rounded.

  // Some columns of `states` states of the same queries over different keys, this being the first.
  struct Parts {
    int states;
    int64_t state_stride;
    int first_column;
    int end_column;
  };

  // Overwrites those columns of this state. Threads may finish different columns at once.
  void finish(const Parts& parts, const Queries& queries, Tensor out) const;

 private:
  float* row_of(Tensor tensor, int query) const {
    return tensor.at(set_.segment->first_row + set_.first_index + query / set_.heads,
                     set_.first_head + query % set_.heads);
  }
  int block_lanes() const { return 2 * floats_.lanes; }
  QueryBlock block_at(int first_query, float* state) const;

  const FloatKernels& floats_;
  const IntegerKernels* integers_;
  QuerySet set_;
  int value_width_;
  float* state_;
  int key_width_ = 0;
  bool causal_ = false;
  float* queries_ = nullptr;
};

}  // namespace abyssal::cpu
