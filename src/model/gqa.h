#pragma once

#include "model/block.h"

namespace abyssal {

// Grouped-query attention, as in Llama and Qwen.
class GroupedAttention final : public AttentionBlock {
 public:
  GroupedAttention(const ModelConfig& config, const Loader& weights, Cache& cache);

  void forward(const Pass& pass, Tensor x, Tensor out) override;
  void remember(const Pass& pass, Tensor x) override;

 private:
  Tensor heads_of(Tensor qkv, int first, int count) const;

  GroupedAttentionConfig config_;
  int heads_;
  float norm_epsilon_;
  RopeLayout rope_layout_;
  Cache& cache_;
  Projections qkv_;
  Owned<float> qkv_bias_;
  Owned<float> query_norm_;
  Owned<float> key_norm_;
  std::unique_ptr<Matrix> output_;
  Owned<float> output_bias_;
};

}  // namespace abyssal
