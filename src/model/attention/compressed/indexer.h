#pragma once

#include <optional>

#include "model/attention/compressed/compressor.h"

namespace abyssal {

// V3.2's lightning indexer, over entries. V4 makes a key for each of them with a compressor of its
// own, and V4.1 from the entry.
class EntryIndexer {
 public:
  static void add_weights(const WeightScope& scope, const CompressedConfig& config,
                          const CompressedLayer& layer);

  EntryIndexer(const CompressedWorkspace& workspace, const CompressedLayer& layer,
               const Loader& weights, const CompressedCaches& caches);

  // For a layer that makes keys. The entries are not yet rotated.
  void write_kv(Operations& ops, Tensor x, Tensor entries) const;
  // Leaves each row's best entries in the workspace.
  void select(const Pass& pass, Tensor x, Tensor query_latent) const;

 private:
  void spread_outliers(Operations& ops, Tensor heads) const;

  const CompressedWorkspace& workspace_;
  const CompressedLayer& layer_;
  const Rotations& rotations_;
  KvCache& keys_;
  std::optional<Compressor> compressor_;
  std::unique_ptr<Matrix> key_projection_;
  Owned<float> key_norm_;
  std::unique_ptr<Matrix> head_weights_;
  std::unique_ptr<Matrix> query_up_;
};

}  // namespace abyssal
