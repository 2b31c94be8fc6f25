#pragma once

#include "model/block.h"
#include "model/indexer.h"

namespace abyssal {

// Whether expanding the segment's keys takes fewer multiply-adds than absorbing its queries. Decode
// steps are always absorbed.
bool expansion_is_cheaper(const LatentAttentionConfig& config, const Segment& segment);

// Sparse only once the indexer has something to leave out.
Run::Form attention_form(const ModelConfig& config, const Segment& segment);

// Multi-head latent attention.
class LatentAttention final : public AttentionBlock {
 public:
  // `indexer` may be null.
  LatentAttention(const ModelConfig& config, const Loader& weights, Cache& cache,
                  std::unique_ptr<Indexer> indexer);

  void forward(const Pass& pass, Tensor x, Tensor out) override;
  void remember(const Pass& pass, Tensor x) override;

 private:
  Tensor make_queries(const Pass& pass, Tensor projected) const;
  void attend_absorbed(const Pass& pass, const Run& run, const Queries& queries, Tensor out) const;

  LatentAttentionConfig config_;
  int heads_;
  int rotary_width_;
  RopeLayout rope_layout_;
  float scale_;
  Cache& cache_;
  std::unique_ptr<Indexer> indexer_;
  Projections down_;
  Owned<float> query_norm_;
  std::unique_ptr<Matrix> query_up_;
  Owned<float> latent_norm_;
  std::unique_ptr<Matrix> key_up_;      // W_UK, for each head.
  std::unique_ptr<Matrix> key_absorb_;  // Its transpose.
  std::unique_ptr<Matrix> value_up_;    // W_UV.
  std::unique_ptr<Matrix> output_;
};

}  // namespace abyssal
