#pragma once

#include "model/attention/kind.h"

namespace abyssal {

// What every layer's KV caches have in common. A page number means the same tokens in all of them.
struct PagedCaches {
  CacheFormat format = CacheFormat::kF32;
  int pages = 0;
};

// Attention and an MLP, each of which adds to the residual stream, and the layer's KV caches.
class Layer {
 public:
  Layer(const ModelConfig& config, int index, const Loader& weights,
        const AttentionWorkspace& workspace, const PagedCaches& paging);

  void add_attention(const Pass& pass, Tensor stream) const;
  void add_mlp(const Pass& pass, Tensor stream) const;
  // Leaves the caches as add_attention() would, and does no more.
  void write_kv(const Pass& pass, Tensor stream) const;

  std::span<const std::unique_ptr<KvCache>> caches() const { return caches_; }

 private:
  Tensor normed(const Pass& pass, Tensor stream, const Owned<float>& norm) const;

  float norm_epsilon_;
  std::vector<std::unique_ptr<KvCache>> caches_;
  Owned<float> attention_norm_;
  std::unique_ptr<AttentionBlock> attention_;
  Owned<float> mlp_norm_;
  std::unique_ptr<Block> mlp_;
};

}  // namespace abyssal
