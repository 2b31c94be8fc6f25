#include "model/activations.h"

#include <algorithm>

namespace abyssal {

Activations::Activations(const ModelConfig& config, int rows, void* memory) {
  const auto place = [&]<typename T>(View<T>& view, int width, int height) {
    void* data = memory != nullptr ? static_cast<std::byte*>(memory) + bytes : nullptr;
    view = View<T>::contiguous(static_cast<T*>(data), height, width);
    bytes += round_up(int64_t{height} * width * int64_t{sizeof(T)}, 256);
  };
  const int heads = config.heads;
  const int rotary = config.rope.width;
  place(tokens, 1, rows);
  place(output_rows, 1, rows);
  place(angles, rotary, rows);
  for (Tensor* tensor : {&stream, &kept, &normed, &branch})
    place(*tensor, config.hidden_size, rows);

  if (const auto* mla = config.latent()) {
    const int query_width = heads * (mla->content_width + rotary);
    const bool low_rank = mla->query_rank > 0;
    place(projected, (low_rank ? mla->query_rank : query_width) + mla->latent_rank + rotary, rows);
    place(queries, low_rank ? query_width : 0, rows);
    place(absorbed, heads * mla->latent_rank, rows);
    place(attended, heads * mla->value_width, rows);
  } else {
    const GroupedAttentionConfig& gqa = *config.grouped();
    place(projected, (heads + 2 * gqa.kv_heads) * gqa.head_width, rows);
    place(attended, heads * gqa.head_width, rows);
  }

  const IndexerConfig& indexer = config.indexer;
  place(index_keys, indexer.width, rows);
  place(index_queries, indexer.heads * indexer.width, rows);
  place(index_head_weights, indexer.heads, rows);
  place(selection, indexer.top_k, rows);

  place(router_logits, config.moe.experts, rows);
  place(routing.experts, config.moe.experts_per_token, rows);
  place(routing.weights, config.moe.experts_per_token, rows);
  place(shared, config.moe.shared_width > 0 ? config.hidden_size : 0, rows);
  const int drafted_rows = config.draft_layer ? rows : 0;
  place(states, config.hidden_size, drafted_rows);
  place(state_rows, 1, drafted_rows);
  place(joined, 2 * config.hidden_size, drafted_rows);
  place(logits, config.vocab_size, std::min(rows, kLogitRows));
}

CacheSpec cache_spec(const ModelConfig& config, CacheFormat format) {
  if (const auto* mla = config.latent()) {
    return {CacheSpec::Record::kLatent, format, 1, mla->latent_rank, config.rope.width};
  }
  const GroupedAttentionConfig& gqa = *config.grouped();
  return {CacheSpec::Record::kKeyValue, format, gqa.kv_heads, gqa.head_width, gqa.head_width};
}

CacheSpec index_cache_spec(const ModelConfig& config, CacheFormat format) {
  return {CacheSpec::Record::kIndexKey, format, 1, config.indexer.width, 0};
}

Limits limits_of(const ModelConfig& config, int rows, int context) {
  const auto padded = [](int width) { return round_up(width, kBlockColumns); };
  const MoeConfig& moe = config.moe;
  Limits limits{
      .rows = rows,
      .context = context,
      .input_width = padded(config.hidden_size * (config.draft_layer ? 2 : 1)),
      .hidden_width =
          std::max(padded(config.dense_width),
                   moe.experts_per_token * padded(moe.expert_width) + padded(moe.shared_width)),
      .experts = moe.experts,
      .experts_per_token = moe.experts_per_token,
      .record_width = std::max(cache_spec(config, CacheFormat::kF32).width(), config.indexer.width),
      .indexed = config.indexer.top_k > 0,
      .stream_width = padded(config.hidden_size)};
  int head_input = config.rope.width;
  if (const auto* mla = config.latent()) {
    head_input = std::max({mla->latent_rank, mla->content_width, mla->value_width});
    limits.input_width = std::max(limits.input_width, padded(mla->query_rank));
    limits.expanded_width = mla->content_width + config.rope.width + mla->value_width;
  }
  limits.input_width = std::max({limits.input_width, config.heads * padded(head_input),
                                 config.indexer.heads * padded(config.indexer.width)});
  return limits;
}

}  // namespace abyssal
