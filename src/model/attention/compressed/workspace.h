#pragma once

#include <map>

#include "model/attention/compressed/config.h"

namespace abyssal {

// A layer rotates everything with one set of frequencies.
struct Rotations {
  Rotations(const RopeConfig& config, int ratio, Arena& arena)
      : forward(config, arena), back(config, arena, -1), entry(config, arena, 1, 1 - ratio) {}

  RopeTable forward;
  RopeTable back;
  RopeTable entry;  // For the entry that a row completes, which lies at its group's first token.
};

// Rotates the last values of every head.
inline void rotate_ends(Operations& ops, Tensor heads, const RopeTable& table) {
  const int width = table.angles().width;
  ops.rope(heads.columns(heads.width - width, width), table.angles(), RopeLayout::kInterleaved);
}

// Variant 1 selects entries, and variant 0 has too few to leave any out.
struct CompressedWorkspace final : AttentionWorkspace {
  CompressedWorkspace(const CompressedConfig& config, Arena& arena);

  std::unique_ptr<AttentionBlock> make_block(int layer, const Loader& weights,
                                             std::span<KvCache* const> caches) const override;
  void prepare(Device& device, const PaddedBatch& padded) override;
  int variant() const override { return selects ? 1 : 0; }
  std::vector<int> variants(int /*rows*/) const override { return {0, 1}; }

  CompressedConfig config;
  std::map<int, Rotations> rotations;  // By the layer's ratio.
  bool selects = false;

  Tensor projected;  // [the queries' latent | the window's record].
  Tensor heads;      // Queries, and then attention's result.
  Tensor grouped;    // That result after each group's projection.

  Tensor compressor_inputs;
  Tensor entries;  // Those of the attention or of the indexer, in the rows that complete one.

  Tensor index_queries;
  Tensor index_head_weights;
  IndexTensor selection;
};

}  // namespace abyssal
