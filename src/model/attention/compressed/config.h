#pragma once

#include <vector>

#include "model/attention/rope.h"

namespace abyssal {

// What one layer's attention has beside its window.
struct CompressedLayer {
  enum class Level : uint8_t { kOnly, kFirst, kSecond };  // Of selection.

  int ratio = 0;               // Tokens to an entry. 0: it sees no entries.
  bool makes_entries = false;  // If not, it sees the latest that a layer has made.
  bool is_sparse = false;      // It sees only selected entries,
  bool selects = false;        // which if not this layer then the latest has selected.
  Level level = Level::kOnly;
  int block = 0;  // DSpark's layers see so many rows at once, as well as the window before them.

  bool makes_keys() const { return makes_entries && is_sparse; }
};

struct CompressedConfig {
  static constexpr int kSparseRatio = 4;
  static constexpr int kHeavyRatio = 128;
  // A page then holds whole groups of any ratio, and whole tiles of the indexer's keys.
  static constexpr int kTokensInPage = kSparseRatio * kPageTokens;

  // V4.1 has no norm on each query head and no bias by position in its compressors, and makes the
  // indexer's keys from the entries.
  bool is_v41 = false;
  int hidden_size = 0;
  int heads = 0;
  int head_width = 0;  // Its last rope.width values are rotated.
  int query_rank = 0;
  int output_groups = 0;  // Runs of heads, each with its own first output projection.
  int output_rank = 0;    // Of each.
  int window = 0;
  float norm_epsilon = 0;
  std::vector<CompressedLayer> layers;  // The model's, and then its drafter's.
  int model_layers = 0;
  RopeConfig rope;  // In layers without entries.
  RopeConfig compressed_rope;

  int index_top_k = 0;
  int index_heads = 0;
  int index_width = 0;
  int candidate_blocks = 0;      // What the first level of selection keeps,
  int candidate_block_keys = 0;  // and of how many entries each.

  int query_width() const { return heads * head_width; }
  // How many groups of tokens an entry pools: its own, and at 4:1 the one before.
  static int groups_pooled(int ratio) { return ratio == kSparseRatio ? 2 : 1; }
};

CompressedConfig read_compressed_config(const Fields& fields, const ModelConfig& model,
                                        bool is_v41);

}  // namespace abyssal
