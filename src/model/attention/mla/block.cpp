#include "model/attention/mla/block.h"

#include <cmath>

namespace abyssal {

MlaBlock::MlaBlock(const MlaWorkspace& workspace, const Loader& weights, KvCache& cache,
                   std::unique_ptr<Indexer> indexer)
    : workspace_(workspace),
      config_(workspace.config),
      scale_(static_cast<float>(config_.rope.score_factor /
                                std::sqrt(config_.content_width + config_.rope.width))),
      cache_(cache),
      indexer_(std::move(indexer)),
      down_(weights.projections("down")),
      query_norm_(weights.vector_if(config_.query_rank > 0, "query_norm")),
      query_up_(config_.query_rank > 0 ? weights.matrix("query_up") : nullptr),
      latent_norm_(weights.vector("latent_norm")),
      key_up_(weights.matrix("key_up")),
      key_absorb_(weights.matrix("key_absorb")),
      value_up_(weights.matrix("value_up")),
      output_(weights.matrix("output")) {}

void MlaBlock::write_kv(const Pass& pass, Tensor x) {
  Operations& ops = pass.ops;
  const Tensor projected = workspace_.projected.first_rows(x.rows);
  down_.apply(ops, x, projected);

  const int rotary = config_.rope.width;
  const int query_columns = projected.width - config_.latent_rank - rotary;
  const Tensor latent = projected.columns(query_columns, config_.latent_rank);
  const Tensor rotary_key = projected.columns(projected.width - rotary, rotary);
  ops.rms_norm(latent, latent_norm_.view(), MlaConfig::kNormEpsilon, latent);
  ops.rope(rotary_key, workspace_.rope.angles(), config_.rope.layout);
  ops.write_cache(cache_, latent, rotary_key);
  if (indexer_) indexer_->write_kv(ops, x);
}

void MlaBlock::forward(const Pass& pass, Tensor x, Tensor out) {
  write_kv(pass, x);
  Operations& ops = pass.ops;
  const int rotary = config_.rope.width;
  const Tensor projected = workspace_.projected.first_rows(x.rows);
  const Tensor query_part = projected.columns(0, projected.width - config_.latent_rank - rotary);

  const Tensor heads = make_queries(ops, query_part).split_heads(config_.heads);
  const Queries queries{heads.columns(0, config_.content_width),
                        heads.columns(config_.content_width, rotary), scale_};
  ops.rope(queries.second, workspace_.rope.angles(), config_.rope.layout);
  if (indexer_) indexer_->select(ops, x, query_part);

  const Tensor attended = workspace_.attended.first_rows(x.rows);
  const Tensor by_head = attended.split_heads(config_.heads);
  for (const Run& run : workspace_.runs) {
    if (run.form == Run::Form::kExpanded) {
      ops.attend_expanded(cache_, run.segments, queries, *key_up_, *value_up_, by_head);
    } else {
      attend_absorbed(ops, run, queries, by_head);
    }
  }
  ops.linear(attended, *output_, out);
}

Tensor MlaBlock::make_queries(Operations& ops, Tensor projected) const {
  if (!query_up_) return projected;
  const Tensor queries = workspace_.queries.first_rows(projected.rows);
  ops.rms_norm(projected, query_norm_.view(), MlaConfig::kNormEpsilon, projected);
  ops.linear(projected, *query_up_, queries);
  return queries;
}

// q . (W_UK c) = (W_UK^T q) . c, and sum(p W_UV c) = W_UV sum(p c): every head attends to the
// latents themselves.
void MlaBlock::attend_absorbed(Operations& ops, const Run& run, const Queries& queries,
                               Tensor out) const {
  const IndexTensor selection =
      run.form == Run::Form::kSparse ? workspace_.selection : IndexTensor();
  const Tensor absorbed = workspace_.absorbed.first_rows(out.rows).split_heads(config_.heads);
  ops.linear(run.rows_of(queries.first), *key_absorb_, run.rows_of(absorbed));
  ops.attend(cache_, run.segments, {absorbed, queries.second, scale_, selection}, absorbed);
  ops.linear(run.rows_of(absorbed), *value_up_, run.rows_of(out));
}

}  // namespace abyssal
