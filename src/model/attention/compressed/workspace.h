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

// Those that a layer has no use for are null. It may have all but the window from an earlier one.
struct CompressedCaches {
  KvCache* window = nullptr;
  KvCache* entries = nullptr;
  KvCache* entry_inputs = nullptr;
  KvCache* keys = nullptr;
  KvCache* key_inputs = nullptr;
};

// Variant 1 selects entries, and variant 0 has too few to leave any out.
struct CompressedWorkspace final : AttentionWorkspace {
  CompressedWorkspace(const CompressedConfig& config, Arena& arena);

  std::unique_ptr<AttentionBlock> make_block(int layer, const Loader& weights,
                                             std::span<KvCache* const> caches) override;
  void prepare(Device& device, const PaddedBatch& padded) override;
  int variant() const override { return selects ? 1 : 0; }
  std::vector<int> variants(int /*rows*/) const override { return {0, 1}; }

  // Of the prepared chunk.
  IndexTensor selection() const { return from_first_row(selections); }
  IndexTensor candidates() const { return from_first_row(candidate_blocks); }
  IndexTensor from_first_row(IndexTensor all) const {
    return all.slice_rows(first_row, all.rows - first_row);
  }

  CompressedConfig config;
  CompressedCaches source;             // Of the latest block that makes entries.
  std::map<int, Rotations> rotations;  // By the layer's ratio.
  bool selects = false;
  int first_row = 0;  // As in PaddedBatch.

  Tensor projected;  // [the queries' latent | the window's record].
  Tensor heads;      // Queries, and then attention's result.
  Tensor grouped;    // That result after each group's projection.

  Tensor compressor_inputs;
  Tensor entries;  // In the rows that complete one.

  Tensor index_keys;
  Tensor index_queries;
  Tensor index_head_weights;
  IndexTensor selections;  // These two are of the whole batch, since later layers may use them.
  IndexTensor candidate_blocks;
};

}  // namespace abyssal
