#include "model/gqa.h"

#include <cmath>

namespace abyssal {

GroupedAttention::GroupedAttention(const ModelConfig& config, const Loader& weights, Cache& cache)
    : config_(*config.grouped()),
      heads_(config.heads),
      norm_epsilon_(config.norm_epsilon),
      rope_layout_(config.rope.layout),
      cache_(cache),
      qkv_(weights.projections("qkv")),
      qkv_bias_(weights.vector_if(config_.qkv_bias, "qkv_bias")),
      query_norm_(weights.vector_if(config_.qk_norm, "query_norm")),
      key_norm_(weights.vector_if(config_.qk_norm, "key_norm")),
      output_(weights.matrix("output")),
      output_bias_(weights.vector_if(config_.output_bias, "output_bias")) {}

// Some of the heads of [q | k | v].
Tensor GroupedAttention::heads_of(Tensor qkv, int first, int count) const {
  return qkv.columns(first * config_.head_width, count * config_.head_width).split_heads(count);
}

void GroupedAttention::remember(const Pass& pass, Tensor x) {
  Backend& backend = pass.backend;
  const Tensor qkv = pass.activations.projected.first_rows(x.rows);
  qkv_.apply(backend, x, qkv);
  if (config_.qkv_bias) backend.add(qkv_bias_.view().repeat_row(x.rows), 1, qkv);

  const Tensor queries = heads_of(qkv, 0, heads_);
  const Tensor keys = heads_of(qkv, heads_, config_.kv_heads);
  const Tensor values = heads_of(qkv, heads_ + config_.kv_heads, config_.kv_heads);
  if (config_.qk_norm) {
    backend.rms_norm(queries, query_norm_.view(), norm_epsilon_, queries);
    backend.rms_norm(keys, key_norm_.view(), norm_epsilon_, keys);
  }
  backend.rope(heads_of(qkv, 0, heads_ + config_.kv_heads), pass.angles, rope_layout_);
  backend.write_cache(cache_, keys, values);
}

void GroupedAttention::forward(const Pass& pass, Tensor x, Tensor out) {
  remember(pass, x);
  Backend& backend = pass.backend;
  const Tensor queries = heads_of(pass.activations.projected.first_rows(x.rows), 0, heads_);

  const Tensor attended = pass.activations.attended.first_rows(x.rows);
  const auto scale = static_cast<float>(1 / std::sqrt(config_.head_width));
  backend.attend(cache_, pass.segments, {queries, {}, scale}, attended.split_heads(heads_));
  backend.linear(attended, *output_, out);
  if (config_.output_bias) backend.add(output_bias_.view().repeat_row(x.rows), 1, out);
}

}  // namespace abyssal
