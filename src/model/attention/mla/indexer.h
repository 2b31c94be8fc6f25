#pragma once

#include "model/attention/mla/workspace.h"

namespace abyssal {

// The lightning indexer of DeepSeek V3.2, which picks the tokens that a layer's attention may see.
class Indexer {
 public:
  Indexer(const MlaWorkspace& workspace, const Loader& weights, KvCache& cache);

  // Caches every row's key.
  void write_kv(Operations& ops, Tensor x);
  // Fills the workspace's `selection` for the sparse runs.
  void select(Operations& ops, Tensor x, Tensor query_latent);

 private:
  void rotate(Operations& ops, Tensor heads, Tensor angles) const;

  const MlaWorkspace& workspace_;
  const IndexerConfig& config_;
  KvCache& cache_;
  std::unique_ptr<Matrix> key_;
  std::unique_ptr<Matrix> head_weights_;
  Owned<float> key_norm_;
  Owned<float> key_bias_;
  std::unique_ptr<Matrix> query_up_;
};

}  // namespace abyssal
