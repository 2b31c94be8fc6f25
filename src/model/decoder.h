#pragma once

#include <array>
#include <map>

#include "model/logits.h"
#include "model/mtp.h"

namespace abyssal {

// Which back end holds what.
struct Placement {
  Backend& main;
  // By layer, where it isn't `main`. It must be able to take `main`'s tensors.
  std::map<int, ExpertRunner*> routed_experts;
  Communicator* communicator = nullptr;  // Null: no other rank holds anything.

  ExpertRunner& experts_of(int layer) const {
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
  Decoder(Decoder&&) = delete;

  // Puts all that varies from step to step into fixed buffers. The batch must outlive forward().
  void prepare(const Batch& batch) { workspace_.prepare(batch); }
  // Returns the states of the batch's output rows. Allocates nothing and reads nothing back.
  Tensor forward();
  // Of up to kLogitRows states; valid until the next call. Only rank 0 gets them whole.
  Tensor logits(Tensor states);
  // Of any number of states. Other ranks than 0 pass an empty reader.
  void read_logits(Tensor states, const LogitsReader& reader);

  DraftLayer* draft_layer() const { return draft_layer_.get(); }  // May be null.

  // Runs every static shape once, over the first pages.
  void warm_up();

  // Caches random records for the prepared batch, as a benchmark's stand-in for a long prompt.
  void fill_cache();

 private:
  void run_layers(Tensor kept);
  std::array<std::optional<Token>, kLogitRows> draw(Tensor logits, int first,
                                                    const LogitsReader& reader);

  Communicator alone_;
  Workspace workspace_;
  std::vector<int> vocabulary_cuts_ = {0};
  std::unique_ptr<Matrix> embedding_;
  std::vector<Layer> layers_;
  Owned<float> norm_;
  std::unique_ptr<Matrix> head_;
  std::unique_ptr<DraftLayer> draft_layer_;
  std::vector<float> host_logits_;
};

}  // namespace abyssal
