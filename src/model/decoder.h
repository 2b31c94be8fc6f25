#pragma once

#include <array>

#include "model/dspark.h"
#include "model/engram/engram.h"
#include "model/logits.h"
#include "model/mtp.h"

namespace abyssal {

// The whole model, from tokens to logits. The weights must outlive it.
class Decoder {
 public:
  Decoder(const ModelConfig& config, const WeightStore& weights, const Placement& placement,
          CacheFormat cache_format, const Capacity& capacity);
  Decoder(Decoder&&) = delete;

  // Puts all that varies from step to step into fixed buffers. The batch must outlive forward().
  void prepare(const Batch& batch, std::optional<int> variant = {});
  // Returns the states of the batch's output rows. Allocates nothing and reads nothing back.
  Tensor forward();
  // Of up to kLogitRows states, and no more than a chunk has; valid until the next call. Only rank
  // 0 gets them whole.
  Tensor logits(Tensor states, std::span<const int32_t> shortlist = {});
  // Of any number of states. Other ranks than 0 pass an empty reader.
  void read_logits(Tensor states, const LogitsReader& reader);

  DraftLayer* draft_layer() const { return draft_layer_.get(); }  // May be null.
  // PassKind::kDraftBlock, for no more rows than logits() takes.
  void draft_blocks(const Batch& batch, const LogitsReader& reader);

  std::vector<KvCache*> caches() const;  // Of every layer, and then the drafter's.

  void instrument(Instrument* instrument) { workspace_.instrument(instrument); }

  // Runs every static shape once, over the first pages.
  void warm_up();

  void write_random_kv(const Batch& batch);  // PassKind::kRandomKv.

 private:
  void run_layers();
  bool drafter_needs_last_mlp() const;
  void hand_over(Tensor logits, int first, const LogitsReader& reader);
  std::array<std::optional<Token>, kLogitRows> sample_on_device(Tensor logits, int first,
                                                                const LogitsReader& reader);

  Workspace workspace_;
  std::vector<int> vocabulary_cuts_ = {0};
  std::unique_ptr<Matrix> embedding_;
  std::optional<Engram> engram_;
  std::vector<Layer> layers_;
  std::unique_ptr<Residual> last_;  // What the output head reads through.
  std::unique_ptr<Matrix> head_;
  std::unique_ptr<DraftLayer> draft_layer_;
  std::unique_ptr<Dspark> dspark_;
  std::vector<float> host_logits_;
};

}  // namespace abyssal
