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

// Returns the queries or their latent.
Tensor MlaBlock::project(Operations& ops, const Norm& input) const {
  const Tensor projected = workspace_.projected.first_rows(input.x.rows);
  down_.apply(ops, input, projected);
  return projected.columns(0, projected.width - cache_.spec().width());
}

// `heads` are the queries, if they are wanted.
void MlaBlock::rotate_and_cache(Operations& ops, Tensor x, Tensor heads) {
  const Tensor projected = workspace_.projected.first_rows(x.rows);
  const int width = cache_.spec().width();
  ops.rotate_and_cache(cache_, {.queries = {heads, {}, config_.content_width},
                                .keys = {projected.columns(projected.width - width, width),
                                         latent_norm_.view(), config_.latent_rank},
                                .angles = workspace_.rope.angles(),
                                .layout = config_.rope.layout,
                                .epsilon = MlaConfig::kNormEpsilon});
  if (indexer_) indexer_->write_kv(ops, x);
}

void MlaBlock::write_kv(const Pass& pass, const Norm& input) {
  project(pass.ops, input);
  rotate_and_cache(pass.ops, input.out, {});
}

void MlaBlock::forward(const Pass& pass, const Norm& input, Tensor out) {
  Operations& ops = pass.ops;
  const Tensor x = input.out;
  const Tensor query_part = project(ops, input);
  const Tensor heads = make_queries(ops, query_part).split_heads(config_.heads);
  rotate_and_cache(ops, x, heads);
  if (indexer_) indexer_->select(ops, x, query_part);

  const Queries queries{heads.columns(0, config_.content_width),
                        heads.columns(config_.content_width, config_.rope.width), scale_};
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
  ops.norm_and_linear({projected, query_norm_.view(), MlaConfig::kNormEpsilon, projected},
                      *query_up_, queries);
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
