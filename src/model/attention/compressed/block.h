#pragma once

#include <optional>

#include "model/attention/compressed/indexer.h"

namespace abyssal {

// The attention of one layer of DeepSeek V4 or V4.1.
class CompressedBlock final : public AttentionBlock {
 public:
  CompressedBlock(const CompressedWorkspace& workspace, const CompressedLayer& layer,
                  const Loader& weights, const CompressedCaches& caches);

  void forward(const Pass& pass, const Norm& input, Tensor out) override;
  void write_kv(const Pass& pass, const Norm& input) override;

 private:
  void rotate_and_cache(Operations& ops, Tensor x, Tensor heads);

  const CompressedWorkspace& workspace_;
  const CompressedConfig& config_;
  const CompressedLayer& layer_;
  const Rotations& rotations_;
  KvCache& window_;
  KvCache* entries_;
  std::optional<Compressor> compressor_;
  std::optional<EntryIndexer> indexer_;

  Projections down_;  // To the queries' latent, and to the window's record.
  Owned<float> query_norm_;
  std::unique_ptr<Matrix> query_up_;
  Owned<float> ones_;  // For a norm that has no weight.
  Owned<float> record_norm_;
  Owned<float> sinks_;
  std::unique_ptr<Matrix> group_output_;
  std::unique_ptr<Matrix> output_;
};

}  // namespace abyssal
