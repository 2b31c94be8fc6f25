#pragma once

#include <vector>

#include "model/attention/rope.h"

namespace abyssal {

// DeepSeek's sparse attention. A layer without an indexer uses the selection of the last one that
// had.
struct IndexerConfig {
  int top_k = 0;  // 0: attention is dense.
  int heads = 0;
  int width = 0;
  RopeLayout rope_layout = RopeLayout::kHalfSplit;
  std::vector<bool> in_layer;
};

struct MlaConfig {
  // DeepSeek's code and transformers fix this for the inner norms, whatever rms_norm_eps says.
  static constexpr float kNormEpsilon = 1e-6F;

  int layers = 0;
  int hidden_size = 0;
  int heads = 0;
  int query_rank = 0;  // 0: queries are projected directly.
  int latent_rank = 0;
  int content_width = 0;  // The part of a head's key that isn't rotated.
  int value_width = 0;
  bool split_latent_up = false;  // On disk, kv_b_proj is a transposed key part and a value part.
  RopeConfig rope;
  IndexerConfig indexer;

  int query_width() const { return heads * (content_width + rope.width); }
  bool is_sparse() const { return indexer.top_k > 0; }
  // A draft layer has its own.
  bool has_indexer(int layer) const {
    return is_sparse() && (layer == layers || indexer.in_layer[layer]);
  }
};

MlaConfig read_mla_config(const Fields& fields, const ModelConfig& model);
IndexerConfig read_indexer_config(const Fields& fields, const MlaConfig& mla);

}  // namespace abyssal
