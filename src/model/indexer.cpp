#include "model/indexer.h"

namespace abyssal {
namespace {

constexpr float kNormEpsilon = 1e-6F;

}  // namespace

Indexer::Indexer(const ModelConfig& config, const Loader& weights, Cache& cache, CacheFormat format)
    : heads_(config.indexer.heads),
      rope_layout_(config.indexer.rope_layout),
      rounded_(format != CacheFormat::kF32),
      cache_(cache),
      key_(weights.matrix("key")),
      head_weights_(weights.precise_matrix("head_weights")),
      key_norm_(weights.vector("key_norm")),
      key_bias_(weights.vector("key_bias")),
      query_up_(weights.matrix("query_up")) {}

// Unlike MLA's, the rotary part comes first. The Hadamard transform changes no dot product; it
// spreads outliers before the rounding to 8 bits.
void Indexer::rotate(Backend& backend, Tensor heads, Tensor angles) const {
  backend.rope(heads.columns(0, angles.width), angles, rope_layout_);
  if (rounded_) backend.hadamard(heads);
}

void Indexer::remember(const Pass& pass, Tensor x) {
  Backend& backend = pass.backend;
  const Tensor keys = pass.activations.index_keys.first_rows(x.rows);
  backend.linear(x, *key_, keys);
  backend.layer_norm(keys, key_norm_.view(), key_bias_.view(), kNormEpsilon);
  rotate(backend, keys, pass.angles);
  backend.write_index_keys(cache_, keys);
}

void Indexer::select(const Pass& pass, Tensor x, Tensor query_latent) {
  Backend& backend = pass.backend;
  const Activations& activations = pass.activations;
  // The paper also divides the head weights by sqrt(heads * width), which changes no ranking.
  const Tensor queries = activations.index_queries.first_rows(x.rows);
  const Tensor head_weights = activations.index_head_weights.first_rows(x.rows);
  for (const Run& run : pass.runs) {
    if (run.form != Run::Form::kSparse) continue;
    backend.linear(run.rows_of(x), *head_weights_, run.rows_of(head_weights));
    backend.linear(run.rows_of(query_latent), *query_up_, run.rows_of(queries));
    rotate(backend, run.rows_of(queries).split_heads(heads_), run.rows_of(pass.angles));
    backend.select(cache_, run.segments, queries.split_heads(heads_), head_weights,
                   activations.selection);
  }
}

}  // namespace abyssal
