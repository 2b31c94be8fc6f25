#include "model/attention/compressed/indexer.h"

namespace abyssal {

void EntryIndexer::add_weights(const WeightScope& scope, const CompressedConfig& config) {
  const int hidden = config.hidden_size;
  Compressor::add_weights(scope.within("compressor", "compressor"), hidden,
                          CompressedConfig::kSparseRatio, config.index_width);
  scope.add_input("head_weights", Role::kIndexer,
                  {{"weights_proj.weight", config.index_heads, hidden}});
  scope.add("query_up", Role::kIndexer,
            {{"wq_b.weight", config.index_heads * config.index_width, config.query_rank}});
}

EntryIndexer::EntryIndexer(const CompressedWorkspace& workspace, const Loader& weights,
                           KvCache& keys, KvCache& inputs)
    : workspace_(workspace),
      keys_(keys),
      compressor_(workspace, weights.within("compressor"), inputs),
      head_weights_(weights.precise_matrix("head_weights")),
      query_up_(weights.matrix("query_up")) {}

// Before the rounding to 8 bits. It changes no dot product.
void EntryIndexer::spread_outliers(Operations& ops, Tensor heads) const {
  if (keys_.spec().format != CacheFormat::kF32) ops.hadamard(heads);
}

void EntryIndexer::write_kv(Operations& ops, Tensor x) const {
  const Tensor keys = compressor_.compress(ops, x);
  spread_outliers(ops, keys);
  ops.write_index_keys(keys_, keys);
}

// The paper also divides the head weights by sqrt(heads * width), which changes no ranking.
IndexTensor EntryIndexer::select(const Pass& pass, Tensor x, Tensor query_latent) const {
  Operations& ops = pass.ops;
  const Tensor queries = workspace_.index_queries.first_rows(x.rows);
  const Tensor heads = queries.split_heads(workspace_.config.index_heads);
  const Tensor head_weights = workspace_.index_head_weights.first_rows(x.rows);
  ops.linear(x, *head_weights_, head_weights);
  ops.linear(query_latent, *query_up_, queries);
  rotate_ends(ops, heads, workspace_.rotations.at(CompressedConfig::kSparseRatio).forward);
  spread_outliers(ops, heads);
  ops.select(keys_, pass.segments, heads, head_weights, workspace_.selection);
  return workspace_.selection;
}

}  // namespace abyssal
