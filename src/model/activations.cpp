#include "model/activations.h"

#include <algorithm>

#include "model/attention/kind.h"

namespace abyssal {

Activations::Activations(const ModelConfig& config, Arena& arena) {
  const int hidden = config.hidden_size;
  tokens = arena.per_row<int32_t>(1);
  output_rows = arena.per_row<int32_t>(1);
  for (Tensor* tensor : {&stream, &kept, &normed, &branch}) *tensor = arena.per_row(hidden);

  router_logits = arena.per_row(config.moe.experts);
  routing.experts = arena.per_row<int32_t>(config.moe.experts_per_token);
  routing.weights = arena.per_row(config.moe.experts_per_token);
  shared = arena.per_row(config.moe.shared_width > 0 ? hidden : 0);

  const int drafted_rows = config.draft_layer ? arena.rows() : 0;
  states = arena.place(drafted_rows, hidden);
  state_rows = arena.place<int32_t>(drafted_rows, 1);
  joined = arena.place(drafted_rows, 2 * hidden);
  logits = arena.place(std::min(arena.rows(), kLogitRows), config.vocab_size);
}

int64_t activation_bytes(const ModelConfig& config, int rows) {
  Arena counting(rows, nullptr);
  const Activations common(config, counting);
  config.attention->make_workspace(counting);
  return counting.bytes();
}

Limits limits_of(const ModelConfig& config, int rows, int context) {
  const MoeConfig& moe = config.moe;
  Limits limits{.rows = rows,
                .context = context,
                .input_width = padded_width(config.hidden_size * (config.draft_layer ? 2 : 1)),
                .hidden_width = std::max(padded_width(config.dense_width),
                                         moe.experts_per_token * padded_width(moe.expert_width) +
                                             padded_width(moe.shared_width)),
                .experts = moe.experts,
                .experts_per_token = moe.experts_per_token,
                .stream_width = padded_width(config.hidden_size)};
  for (int layer = 0; layer < config.all_layers(); ++layer) {
    for (const CacheSpec& cache : config.attention->caches(layer, CacheFormat::kF32)) {
      limits.record_width = std::max(limits.record_width, cache.record.width());
      limits.indexed |= cache.record.kind == RecordSpec::Kind::kIndexKey;
    }
  }
  config.attention->raise_limits(limits);
  return limits;
}

}  // namespace abyssal
