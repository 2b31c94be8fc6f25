#pragma once

#include <optional>

#include "model/attention/compressed/indexer.h"

namespace abyssal {

// The attention of one layer of DeepSeek V4.
class CompressedBlock final : public AttentionBlock {
 public:
  // A layer has the first one, three or five of these.
  enum Cache : uint8_t { kWindow, kEntries, kEntryInputs, kIndexKeys, kIndexInputs };

  CompressedBlock(const CompressedWorkspace& workspace, int layer, const Loader& weights,
                  std::span<KvCache* const> caches);

  void forward(const Pass& pass, Tensor x, Tensor out) override;
  void write_kv(const Pass& pass, Tensor x) override;

 private:
  const CompressedWorkspace& workspace_;
  const CompressedConfig& config_;
  const Rotations& rotations_;
  KvCache& window_;
  KvCache* entries_ = nullptr;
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
