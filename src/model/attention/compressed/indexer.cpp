#include "model/attention/compressed/indexer.h"

namespace abyssal {

void EntryIndexer::add_weights(const WeightScope& scope, const CompressedConfig& config,
                               const CompressedLayer& layer) {
  const int hidden = config.hidden_size;
  if (!config.is_v41) {
    Compressor::add_weights(scope.within("compressor", "compressor"), config, layer.ratio,
                            config.index_width);
  } else if (layer.makes_keys()) {
    scope.add("key_projection", Role::kIndexer,
              {{"wk.weight", config.index_width, config.head_width}});
    scope.vector("key_norm", "k_norm.weight", config.index_width);
  }
  scope.add_input("head_weights", Role::kIndexer,
                  {{"weights_proj.weight", config.index_heads, hidden}});
  scope.add("query_up", Role::kIndexer,
            {{"wq_b.weight", config.index_heads * config.index_width, config.query_rank}});
}

EntryIndexer::EntryIndexer(const CompressedWorkspace& workspace, const CompressedLayer& layer,
                           const Loader& weights, const CompressedCaches& caches)
    : workspace_(workspace),
      layer_(layer),
      rotations_(workspace.rotations.at(layer.ratio)),
      keys_(*caches.keys),
      head_weights_(weights.precise_matrix("head_weights")),
      query_up_(weights.matrix("query_up")) {
  if (!workspace.config.is_v41) {
    compressor_.emplace(workspace, weights.within("compressor"), caches.key_inputs);
  } else if (layer.makes_keys()) {
    key_projection_ = weights.matrix("key_projection");
    key_norm_ = weights.vector("key_norm");
  }
}

// Before the rounding to 8 bits. It changes no dot product.
void EntryIndexer::spread_outliers(Operations& ops, Tensor heads) const {
  if (keys_.spec().format != CacheFormat::kF32) ops.hadamard(heads);
}

void EntryIndexer::write_kv(Operations& ops, Tensor x, Tensor entries) const {
  const Tensor keys = workspace_.index_keys.first_rows(x.rows);
  if (compressor_) {
    compressor_->compress(ops, x, keys);
  } else {
    ops.linear(entries, *key_projection_, keys);
    ops.rms_norm(keys, key_norm_.view(), workspace_.config.norm_epsilon, keys);
  }
  rotate_ends(ops, keys, rotations_.entry);
  spread_outliers(ops, keys);
  ops.write_index_keys(keys_, keys);
}

// The paper also divides the head weights by sqrt(heads * width), which changes no ranking.
void EntryIndexer::select(const Pass& pass, Tensor x, Tensor query_latent) const {
  Operations& ops = pass.ops;
  const Tensor queries = workspace_.index_queries.first_rows(x.rows);
  const Tensor heads = queries.split_heads(workspace_.config.index_heads);
  const Tensor head_weights = workspace_.index_head_weights.first_rows(x.rows);
  ops.linear(x, *head_weights_, head_weights);
  ops.linear(query_latent, *query_up_, queries);
  rotate_ends(ops, heads, rotations_.forward);
  spread_outliers(ops, heads);
  if (layer_.level == CompressedLayer::Level::kOnly)
    return ops.select(keys_, pass.segments, heads, head_weights, workspace_.selection());
  const Candidates candidates{workspace_.candidates(), workspace_.config.candidate_block_keys,
                              layer_.level == CompressedLayer::Level::kSecond};
  ops.select_in_levels(keys_, pass.segments, heads, head_weights, candidates,
                       workspace_.selection());
}

}  // namespace abyssal
