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
  for (Tensor* tensor : {&stream, &kept}) *tensor = arena.per_batch_row(config.row_width());
  mix = arena.per_batch_row(
      config.has_streams() && !config.shifted_reads ? config.residual.mix_width() : 0);
  for (Tensor* tensor : {&normed, &branch}) *tensor = arena.per_batch_row(hidden);

  router_logits = arena.per_row(config.moe.experts);
  routing.experts = arena.per_batch_row<int32_t>(config.moe.experts_per_token);
  routing.weights = arena.per_batch_row(config.moe.experts_per_token);

  for (size_t i = 0; i < config.engram.layers.size(); ++i)
    engram_rows.push_back(arena.per_row(config.engram.width()));
  engram_memory = arena.per_row(engram_rows.empty() ? 0 : config.stream_width() + hidden);

  logits = arena.place(std::min(arena.rows(), kLogitRows), config.vocab_size);
  if (config.draft_layer) state_rows = arena.per_row<int32_t>(1);
  if (config.uses_mtp()) {
    states = arena.per_batch_row(config.stream_width());
    joined = arena.per_row(std::max(2 * hidden, config.stream_width()));
  } else if (config.uses_dspark()) {
    states = arena.per_batch_row(static_cast<int>(config.dspark->taps.size()) * hidden);
    for (Tensor* tensor : {&draft_logits, &transitions})
      *tensor = arena.place(logits.rows, logits.width);
    markov_states = arena.place(logits.rows, config.dspark->markov_rank);
  }
}

int64_t activation_bytes(const ModelConfig& config, int rows, int batch_rows) {
  Arena counting(rows, batch_rows, nullptr);
  const Activations common(config, counting);
  config.attention->make_workspace(counting);
  // What the RowStore looks up for a batch.
  counting.per_batch_row(static_cast<int>(config.engram.layers.size()) * config.engram.width());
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
  if (!config.engram.layers.empty()) needed.push_back(kRecall);
  if (config.uses_dspark()) needed.push_back(kBidirectional);
  return needed;
}

Limits limits_of(const ModelConfig& config, int rows, int context, const Capacity& capacity) {
  const MoeConfig& moe = config.moe;
  Limits limits{.rows = rows,
                .context = context,
                .input_width = padded_width(config.hidden_size * (config.uses_mtp() ? 2 : 1)),
                .hidden_width = std::max(padded_width(config.dense_width),
                                         moe.experts_per_token * padded_width(moe.expert_width) +
                                             padded_width(moe.shared_width)),
                .experts = moe.experts,
                .experts_per_token = moe.experts_per_token,
                .stream_width = padded_width(config.hidden_size),
                .mix_width = config.has_streams() ? config.residual.mix_width() : 0,
                .expert_rows = capacity.expert_rows,
                .streamed_rows = capacity.streamed_rows};
  if (config.uses_mtp()) limits.allow_input(config.residual.streams, config.hidden_size);
  if (config.uses_dspark()) {
    limits.allow_input(static_cast<int>(config.dspark->taps.size()), config.hidden_size);
    limits.allow_input(1, config.dspark->markov_rank);
  }
  if (!config.engram.layers.empty()) limits.allow_input(1, config.engram.width());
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
