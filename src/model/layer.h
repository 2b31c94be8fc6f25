#pragma once

#include "model/block.h"

namespace abyssal {

struct LayerPlan {
  bool indexed = false;
  ExpertRunner* routed_experts = nullptr;  // Null: the MLP is dense.
  CacheFormat cache_format = CacheFormat::kF32;
  int pages = 0;
};

// Attention and an MLP, each of which adds to the residual stream, and the layer's caches.
class Layer {
 public:
  Layer(const ModelConfig& config, const Loader& weights, const LayerPlan& plan);

  void add_attention(const Pass& pass, Tensor stream) const;
  void add_mlp(const Pass& pass, Tensor stream) const;
  // Leaves the caches as add_attention() would, and does no more.
  void remember(const Pass& pass, Tensor stream) const;

  // Caches `records` and `index_keys` as they are.
  void fill_cache(Backend& backend, Tensor records, Tensor index_keys) const;

 private:
  Tensor normed(const Pass& pass, Tensor stream, const Owned<float>& norm) const;

  float norm_epsilon_;
  CacheSpec cache_spec_;
  std::unique_ptr<Cache> cache_;
  std::unique_ptr<Cache> index_cache_;
  Owned<float> attention_norm_;
  std::unique_ptr<AttentionBlock> attention_;
  Owned<float> mlp_norm_;
  std::unique_ptr<Block> mlp_;
};

}  // namespace abyssal
