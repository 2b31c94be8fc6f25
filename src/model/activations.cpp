#include "model/activations.h"

#include <algorithm>

#include "model/attention/kind.h"

namespace abyssal {

Activations::Activations(const ModelConfig& config, Arena& arena) {
  const int hidden = config.hidden_size;
  tokens = arena.per_batch_row<int32_t>(1);
  output_rows = arena.per_batch_row<int32_t>(1);
  for (IndexTensor* ids : {&token_ids, &output_token_ids})
    *ids = arena.per_batch_row<int32_t>(config.moe.hashed_layers > 0 ? 1 : 0);
  each_row = arena.per_batch_row<int32_t>(config.has_streams() ? 1 : 0);
  for (Tensor* tensor : {&stream, &kept}) *tensor = arena.per_batch_row(config.stream_width());
  mix = arena.per_batch_row(config.has_streams() ? config.residual.mix_width() : 0);
  for (Tensor* tensor : {&normed, &branch}) *tensor = arena.per_batch_row(hidden);

  router_logits = arena.per_row(config.moe.experts);
  routing.experts = arena.per_batch_row<int32_t>(config.moe.experts_per_token);
  routing.weights = arena.per_batch_row(config.moe.experts_per_token);
  shared = arena.per_batch_row(config.moe.shared_width > 0 ? hidden : 0);

  const int drafted_rows = config.draft_layer ? arena.rows() : 0;
  states = arena.place(config.draft_layer ? arena.batch_rows() : 0, config.stream_width());
  state_rows = arena.place<int32_t>(drafted_rows, 1);
  joined = arena.place(drafted_rows, std::max(2 * hidden, config.stream_width()));
  logits = arena.place(std::min(arena.rows(), kLogitRows), config.vocab_size);
}

int64_t activation_bytes(const ModelConfig& config, int rows, int batch_rows) {
  Arena counting(rows, batch_rows, nullptr);
  const Activations common(config, counting);
  config.attention->make_workspace(counting);
  return counting.bytes();
}

std::vector<std::string_view> operations_needed(const ModelConfig& config) {
  using namespace optional_operation;
  const MoeConfig& moe = config.moe;
  std::vector<std::string_view> needed = config.attention->needs();
  if (config.has_streams()) needed.push_back(kStreams);
  if (moe.hashed_layers > 0 || moe.router.scoring == RouterSpec::Scoring::kSqrtSoftplus)
    needed.push_back(kRouteByToken);
  if (std::isfinite(moe.swiglu_limit)) needed.push_back(kClampedSwiglu);
  return needed;
}

Limits limits_of(const ModelConfig& config, int rows, int context, const Capacity& capacity) {
  const MoeConfig& moe = config.moe;
  Limits limits{.rows = rows,
                .context = context,
                .input_width = padded_width(config.hidden_size * (config.draft_layer ? 2 : 1)),
                .hidden_width = std::max(padded_width(config.dense_width),
                                         moe.experts_per_token * padded_width(moe.expert_width) +
                                             padded_width(moe.shared_width)),
                .experts = moe.experts,
                .experts_per_token = moe.experts_per_token,
                .stream_width = padded_width(config.hidden_size),
                .mix_width = config.has_streams() ? config.residual.mix_width() : 0,
                .expert_rows = capacity.expert_rows,
                .streamed_rows = capacity.streamed_rows};
  if (config.draft_layer) limits.allow_input(config.residual.streams, config.hidden_size);
  for (int layer = 0; layer < config.all_layers(); ++layer) {
    for (const RecordSpec& cache : config.attention->caches(layer, CacheFormat::kF32)) {
      if (cache.kind == RecordSpec::Kind::kCompressorInput) continue;
      limits.record_width = std::max(limits.record_width, cache.width());
      limits.window = std::max(limits.window, cache.window);
      limits.indexed |= cache.kind == RecordSpec::Kind::kIndexKey;
    }
  }
  config.attention->raise_limits(limits);
  return limits;
}

}  // namespace abyssal
