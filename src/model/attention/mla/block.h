#pragma once

#include "model/attention/mla/indexer.h"

namespace abyssal {

// The multi-head latent attention of one layer.
class MlaBlock final : public AttentionBlock {
 public:
  // `indexer` may be null.
  MlaBlock(const MlaWorkspace& workspace, const Loader& weights, KvCache& cache,
           std::unique_ptr<Indexer> indexer);

  void forward(const Pass& pass, const Norm& input, Tensor out) override;
  void write_kv(const Pass& pass, const Norm& input) override;

 private:
  Tensor project(Operations& ops, const Norm& input) const;
  void rotate_and_cache(Operations& ops, Tensor x, Tensor heads);
  Tensor make_queries(Operations& ops, Tensor projected) const;
  void attend_absorbed(Operations& ops, const Run& run, const Queries& queries, Tensor out) const;

  const MlaWorkspace& workspace_;
  const MlaConfig& config_;
  float scale_;
  KvCache& cache_;
  std::unique_ptr<Indexer> indexer_;
  Projections down_;  // W_DQ or W_Q, and then W_DKV with W_KR.
  Owned<float> query_norm_;
  std::unique_ptr<Matrix> query_up_;  // W_UQ.
  Owned<float> latent_norm_;
  std::unique_ptr<Matrix> key_up_;      // W_UK, for each head.
  std::unique_ptr<Matrix> key_absorb_;  // Its transpose.
  std::unique_ptr<Matrix> value_up_;    // W_UV.
  std::unique_ptr<Matrix> output_;
};

}  // namespace abyssal
