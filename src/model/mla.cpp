#include "model/mla.h"

#include <cmath>

namespace abyssal {

bool expansion_is_cheaper(const LatentAttentionConfig& config, const Segment& segment) {
  if (segment.rows <= kMaxDecodeRows) return false;
  // For each head. A new token passes through W_UK and W_UV in either form, a cached one only if it
  // is expanded.
  const double head_width = config.content_width + config.value_width;
  const double pairs = segment.rows * (segment.cached + (segment.rows + 1) / 2.0);
  return pairs * (2 * config.latent_rank - head_width) >
         head_width * config.latent_rank * segment.cached;
}

Run::Form attention_form(const ModelConfig& config, const Segment& segment) {
  if (config.indexer.top_k > 0 && segment.length() > config.indexer.top_k)
    return Run::Form::kSparse;
  const bool expand = config.latent() != nullptr && expansion_is_cheaper(*config.latent(), segment);
  return expand ? Run::Form::kExpanded : Run::Form::kAbsorbed;
}

LatentAttention::LatentAttention(const ModelConfig& config, const Loader& weights, Cache& cache,
                                 std::unique_ptr<Indexer> indexer)
    : config_(*config.latent()),
      heads_(config.heads),
      rotary_width_(config.rope.width),
      rope_layout_(config.rope.layout),
      scale_(static_cast<float>(config.rope.score_factor /
                                std::sqrt(config_.content_width + rotary_width_))),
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

void LatentAttention::remember(const Pass& pass, Tensor x) {
  Backend& backend = pass.backend;
  const Tensor projected = pass.activations.projected.first_rows(x.rows);
  down_.apply(backend, x, projected);

  const int query_columns = projected.width - config_.latent_rank - rotary_width_;
  const Tensor latent = projected.columns(query_columns, config_.latent_rank);
  const Tensor rotary_key = projected.columns(projected.width - rotary_width_, rotary_width_);
  backend.rms_norm(latent, latent_norm_.view(), config_.norm_epsilon, latent);
  backend.rope(rotary_key, pass.angles, rope_layout_);
  backend.write_cache(cache_, latent, rotary_key);
  if (indexer_) indexer_->remember(pass, x);
}

void LatentAttention::forward(const Pass& pass, Tensor x, Tensor out) {
  remember(pass, x);
  Backend& backend = pass.backend;
  const Tensor projected = pass.activations.projected.first_rows(x.rows);
  const Tensor query_part =
      projected.columns(0, projected.width - config_.latent_rank - rotary_width_);

  const Tensor heads = make_queries(pass, query_part).split_heads(heads_);
  const Queries queries{heads.columns(0, config_.content_width),
                        heads.columns(config_.content_width, rotary_width_), scale_};
  backend.rope(queries.second, pass.angles, rope_layout_);
  if (indexer_) indexer_->select(pass, x, query_part);

  const Tensor attended = pass.activations.attended.first_rows(x.rows);
  for (const Run& run : pass.runs) {
    if (run.form == Run::Form::kExpanded) {
      backend.attend_expanded(cache_, run.segments, queries, *key_up_, *value_up_,
                              attended.split_heads(heads_));
    } else {
      attend_absorbed(pass, run, queries, attended.split_heads(heads_));
    }
  }
  backend.linear(attended, *output_, out);
}

Tensor LatentAttention::make_queries(const Pass& pass, Tensor projected) const {
  if (!query_up_) return projected;
  const Tensor queries = pass.activations.queries.first_rows(projected.rows);
  pass.backend.rms_norm(projected, query_norm_.view(), config_.norm_epsilon, projected);
  pass.backend.linear(projected, *query_up_, queries);
  return queries;
}

// q . (W_UK c) = (W_UK^T q) . c, and sum(p W_UV c) = W_UV sum(p c): every head attends to the
// latents themselves.
void LatentAttention::attend_absorbed(const Pass& pass, const Run& run, const Queries& queries,
                                      Tensor out) const {
  const IndexTensor selection =
      run.form == Run::Form::kSparse ? pass.activations.selection : IndexTensor();
  const Tensor absorbed = pass.activations.absorbed.first_rows(out.rows).split_heads(heads_);
  pass.backend.linear(run.rows_of(queries.first), *key_absorb_, run.rows_of(absorbed));
  pass.backend.attend(cache_, run.segments, {absorbed, queries.second, scale_, selection},
                      absorbed);
  pass.backend.linear(run.rows_of(absorbed), *value_up_, run.rows_of(out));
}

}  // namespace abyssal
