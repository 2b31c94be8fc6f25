#pragma once

#include <vector>

#include "model/attention/rope.h"

namespace abyssal {

struct CompressedConfig {
  static constexpr int kSparseRatio = 4;
  static constexpr int kHeavyRatio = 128;
  // A page then holds whole groups of either ratio, and one tile of the indexer's keys.
  static constexpr int kTokensInPage = kSparseRatio * kPageTokens;

  int hidden_size = 0;
  int heads = 0;
  int head_width = 0;  // Its last rope.width values are rotated.
  int query_rank = 0;
  int output_groups = 0;  // Runs of heads, each with its own first output projection.
  int output_rank = 0;    // Of each.
  int window = 0;
  float norm_epsilon = 0;
  std::vector<int> ratios;  // Of each layer, and then of a draft layer. 0: it has no entries.
  RopeConfig rope;          // In layers without entries.
  RopeConfig compressed_rope;

  int index_top_k = 0;
  int index_heads = 0;
  int index_width = 0;

  int query_width() const { return heads * head_width; }
  bool has_indexer(int layer) const { return ratios[layer] == kSparseRatio; }
  // How many groups of tokens an entry pools: its own, and at 4:1 the one before.
  static int groups_pooled(int ratio) { return ratio == kSparseRatio ? 2 : 1; }
};

CompressedConfig read_compressed_config(const Fields& fields, const ModelConfig& model);

}  // namespace abyssal
