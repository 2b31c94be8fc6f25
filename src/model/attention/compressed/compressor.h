#pragma once

#include "model/attention/compressed/workspace.h"

namespace abyssal {

// Turns each group of `ratio` tokens into one entry: a softmax-weighted average for each channel,
// normed. All its state is in `inputs`, by position, so a rejected draft leaves none.
class Compressor {
 public:
  // Of entries that wide.
  static void add_weights(const WeightScope& scope, const CompressedConfig& config, int ratio,
                          int width);
  static RecordSpec input_cache(int ratio, int width);

  // At 1:1 there is nothing to average, and `inputs` is null.
  Compressor(const CompressedWorkspace& workspace, const Loader& weights, KvCache* inputs);

  // Each row of `out` that ends a group gets its entry, which is yet to be rotated.
  void compress(Operations& ops, Tensor x, Tensor out) const;

 private:
  const CompressedWorkspace& workspace_;
  KvCache* inputs_;
  Projections projection_;      // [values | gates]
  Owned<float> position_bias_;  // [ratio, the gates' width]
  Owned<float> norm_;
};

}  // namespace abyssal
