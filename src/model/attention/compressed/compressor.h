#pragma once

#include "model/attention/compressed/workspace.h"

namespace abyssal {

// Turns each group of `ratio` tokens into one entry: a softmax-weighted average for each channel,
// normed and rotated. All its state is in `inputs`, by position, so a rejected draft leaves none.
class Compressor {
 public:
  // Of entries that wide.
  static void add_weights(const WeightScope& scope, int hidden, int ratio, int width);
  static RecordSpec input_cache(int ratio, int width);

  Compressor(const CompressedWorkspace& workspace, const Loader& weights, KvCache& inputs);

  // The result has an entry in each row that ends a group, and holds until the next call.
  Tensor compress(Operations& ops, Tensor x) const;

 private:
  const CompressedWorkspace& workspace_;
  KvCache& inputs_;
  Projections projection_;      // [values | gates]
  Owned<float> position_bias_;  // [ratio, the gates' width]
  Owned<float> norm_;
};

}  // namespace abyssal
