#pragma once

#include <map>

#include "model/block.h"
#include "model/rope.h"

namespace abyssal {

// Which back end holds what.
struct Placement {
  Backend& main;
  // By layer, where it isn't `main`. It must be able to take `main`'s tensors.
  std::map<int, Backend*> routed_experts;

  Backend& experts_of(int layer) const {
    return routed_experts.contains(layer) ? *routed_experts.at(layer) : main;
  }
};

struct Capacity {
  int rows = 0;  // In one batch.
  int pages = 0;
};

// The whole model, from tokens to logits. The weights and back ends must outlive it.
class Decoder {
 public:
  Decoder(const ModelConfig& config, const WeightStore& weights, const Placement& placement,
          CacheFormat cache_format, const Capacity& capacity);

  // Puts all that varies from step to step into fixed buffers. The batch must outlive forward().
  void prepare(const Batch& batch);
  // Allocates nothing and reads nothing back.
  void forward();
  // Of up to kLogitRows of the batch's output rows; valid until the next call.
  Tensor logits(int first, int count);

  // Caches random records for the prepared batch, as a benchmark's stand-in for a long prompt.
  void fill_cache();

 private:
  struct Layer {
    std::unique_ptr<Cache> cache;
    std::unique_ptr<Cache> index_cache;
    Owned<float> attention_norm;
    std::unique_ptr<Block> attention;
    Owned<float> mlp_norm;
    std::unique_ptr<Block> mlp;
  };

  void add_block(Block& block, const Owned<float>& norm, Tensor stream);

  ModelConfig config_;
  Backend& backend_;
  CacheSpec cache_spec_;
  Rope rope_;
  std::unique_ptr<Buffer> memory_;
  Activations activations_;

  std::unique_ptr<Matrix> embedding_;
  std::vector<Layer> layers_;
  Owned<float> norm_;
  std::unique_ptr<Matrix> head_;

  const Batch* batch_ = nullptr;
  std::vector<Run> runs_;
  std::vector<float> angles_;
};

}  // namespace abyssal
