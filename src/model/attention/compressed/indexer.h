#pragma once

#include "model/attention/compressed/compressor.h"

namespace abyssal {

// V3.2's lightning indexer, over entries. A compressor of its own makes a key for each of them.
class EntryIndexer {
 public:
  static void add_weights(const WeightScope& scope, const CompressedConfig& config);

  EntryIndexer(const CompressedWorkspace& workspace, const Loader& weights, KvCache& keys,
               KvCache& inputs);

  void write_kv(Operations& ops, Tensor x) const;
  // Each row's best entries.
  IndexTensor select(const Pass& pass, Tensor x, Tensor query_latent) const;

 private:
  void spread_outliers(Operations& ops, Tensor heads) const;

  const CompressedWorkspace& workspace_;
  KvCache& keys_;
  Compressor compressor_;
  std::unique_ptr<Matrix> head_weights_;
  std::unique_ptr<Matrix> query_up_;
};

}  // namespace abyssal
