#pragma once

#include "model/attention/kind.h"
#include "model/attention/mla/config.h"

namespace abyssal {

// Consecutive segments whose attention takes the same form.
struct Run {
  enum class Form : uint8_t {
    kAbsorbed,  // Every head attends to the latents themselves.
    kExpanded,  // The latents become each head's keys and values.
    kSparse,    // Absorbed, over the indexer's selection.
  };

  SegmentRange segments;
  int first_row = 0;
  int rows = 0;
  Form form = Form::kAbsorbed;

  Tensor rows_of(Tensor batch) const { return batch.slice_rows(first_row, rows); }
};

// The one with the fewest multiply-adds. Decode steps are never expanded, and a segment is sparse
// only once the indexer has something to leave out.
Run::Form cheapest_form(const MlaConfig& config, const Segment& segment);

// A variant is a form.
struct MlaWorkspace final : AttentionWorkspace {
  MlaWorkspace(const MlaConfig& config, Arena& arena);

  std::unique_ptr<AttentionBlock> make_block(int layer, const Loader& weights,
                                             std::span<KvCache* const> caches) override;
  void prepare(Device& device, const PaddedBatch& padded) override;
  int variant() const override { return static_cast<int>(runs[0].form); }
  std::vector<int> variants(int rows) const override;

  MlaConfig config;
  RopeTable rope;
  std::vector<Run> runs;

  Tensor projected;  // [queries or their latent | latent | rotary key].
  Tensor queries;
  Tensor absorbed;  // Queries, and then attention's result, in the latent space.
  Tensor attended;

  Tensor index_keys;
  Tensor index_queries;
  Tensor index_head_weights;
  IndexTensor selection;   // This chunk's rows of `selections`.
  IndexTensor selections;  // They stay for any later layers that have no indexer of their own.
};

}  // namespace abyssal
