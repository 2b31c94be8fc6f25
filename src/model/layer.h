#pragma once

#include "model/attention/kind.h"
#include "model/paging.h"
#include "model/residual.h"

namespace abyssal {

class MixtureOfExperts;

// Attention and an MLP, each of which adds to the residual stream, and the layer's KV caches.
class Layer {
 public:
  Layer(const ModelConfig& config, int index, const Loader& weights, AttentionWorkspace& workspace,
        CacheFormat format, const Capacity& capacity);

  // Routes the stream as it is some time before the MLP, so that experts on disk are read
  // meanwhile.
  void guess_experts(const Pass& pass, ResidualStream& stream) const;
  void add_attention(const Pass& pass, ResidualStream& stream) const;
  void add_mlp(const Pass& pass, ResidualStream& stream) const;
  // Leaves the caches as add_attention() would, and does no more.
  void write_kv(const Pass& pass, ResidualStream& stream) const;

  AttentionBlock& attention() const { return *attention_; }
  std::span<const std::unique_ptr<KvCache>> caches() const { return caches_; }

 private:
  std::vector<std::unique_ptr<KvCache>> caches_;
  std::unique_ptr<Residual> around_attention_;
  std::unique_ptr<AttentionBlock> attention_;
  std::unique_ptr<Residual> around_mlp_;
  std::unique_ptr<Block> mlp_;
  const MixtureOfExperts* guesser_ = nullptr;  // `mlp_`, if it takes guesses.
};

}  // namespace abyssal
