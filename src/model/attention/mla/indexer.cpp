#include "model/attention/mla/indexer.h"

namespace abyssal {

Indexer::Indexer(const MlaWorkspace& workspace, const Loader& weights, KvCache& cache)
    : workspace_(workspace),
      config_(workspace.config.indexer),
      cache_(cache),
      key_(weights.matrix("key")),
      head_weights_(weights.precise_matrix("head_weights")),
      key_norm_(weights.vector("key_norm")),
      key_bias_(weights.vector("key_bias")),
      query_up_(weights.matrix("query_up")) {}

// Unlike MLA's, the rotary part comes first. The Hadamard transform changes no dot product; it
// spreads outliers before the rounding to 8 bits.
void Indexer::rotate(Operations& ops, Tensor heads, Tensor angles) const {
  ops.rope(heads.columns(0, angles.width), angles, config_.rope_layout);
  if (cache_.spec().format != CacheFormat::kF32) ops.hadamard(heads);
}

void Indexer::write_kv(Operations& ops, Tensor x) {
  const Tensor keys = workspace_.index_keys.first_rows(x.rows);
  ops.linear(x, *key_, keys);
  ops.layer_norm(keys, key_norm_.view(), key_bias_.view(), MlaConfig::kNormEpsilon);
  rotate(ops, keys, workspace_.rope.angles());
  ops.write_index_keys(cache_, keys);
}

void Indexer::select(Operations& ops, Tensor x, Tensor query_latent) {
  // The paper also divides the head weights by sqrt(heads * width), which changes no ranking.
  const Tensor queries = workspace_.index_queries.first_rows(x.rows);
  const Tensor head_weights = workspace_.index_head_weights.first_rows(x.rows);
  for (const Run& run : workspace_.runs) {
    if (run.form != Run::Form::kSparse) continue;
    ops.linear(run.rows_of(x), *head_weights_, run.rows_of(head_weights));
    ops.linear(run.rows_of(query_latent), *query_up_, run.rows_of(queries));
    rotate(ops, run.rows_of(queries).split_heads(config_.heads),
           run.rows_of(workspace_.rope.angles()));
    ops.select(cache_, run.segments, queries.split_heads(config_.heads), head_weights,
               workspace_.selection);
  }
}

}  // namespace abyssal
