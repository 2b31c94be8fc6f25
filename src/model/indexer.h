#pragma once

#include "model/block.h"

namespace abyssal {

// The lightning indexer of DeepSeek V3.2, which picks the tokens that a layer's attention may see.
class Indexer {
 public:
  Indexer(const ModelConfig& config, const Loader& weights, Cache& cache, CacheFormat format);

  // Caches every row's key.
  void remember(const Pass& pass, Tensor x);
  // Fills `activations.selection` for the sparse runs. There it stays for any later layers that
  // have no indexer of their own.
  void select(const Pass& pass, Tensor x, Tensor query_latent);

 private:
  void rotate(Backend& backend, Tensor heads, Tensor angles) const;

  int heads_;
  RopeLayout rope_layout_;
  bool rounded_;
  Cache& cache_;
  std::unique_ptr<Matrix> key_;
  std::unique_ptr<Matrix> head_weights_;
  Owned<float> key_norm_;
  Owned<float> key_bias_;
  std::unique_ptr<Matrix> query_up_;
};

}  // namespace abyssal
