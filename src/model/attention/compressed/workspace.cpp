#include "model/attention/compressed/workspace.h"

#include <algorithm>

#include "model/attention/compressed/block.h"

namespace abyssal {

CompressedWorkspace::CompressedWorkspace(const CompressedConfig& config, Arena& arena)
    : config(config) {
  for (const int ratio : config.ratios)
    rotations.try_emplace(ratio, ratio == 0 ? config.rope : config.compressed_rope, ratio, arena);
  projected = arena.per_row(config.query_rank + config.head_width);
  heads = arena.per_row(config.query_width());
  grouped = arena.per_row(config.output_groups * config.output_rank);

  const int widest = std::max(config.head_width, config.index_width);
  compressor_inputs =
      arena.per_row(2 * CompressedConfig::groups_pooled(CompressedConfig::kSparseRatio) * widest);
  entries = arena.per_row(widest);

  index_queries = arena.per_row(config.index_heads * config.index_width);
  index_head_weights = arena.per_row(config.index_heads);
  selection = arena.per_row<int32_t>(config.index_top_k);
}

std::unique_ptr<AttentionBlock> CompressedWorkspace::make_block(
    int layer, const Loader& weights, std::span<KvCache* const> caches) const {
  return std::make_unique<CompressedBlock>(*this, layer, weights, caches);
}

void CompressedWorkspace::prepare(Device& device, const PaddedBatch& padded) {
  for (auto& [ratio, own] : rotations) {
    own.forward.prepare(device, padded);
    own.back.prepare(device, padded);
    if (ratio > 0) own.entry.prepare(device, padded);
  }
  const auto has_too_many = [&](const Segment& segment) {
    return segment.length() / CompressedConfig::kSparseRatio > config.index_top_k;
  };
  selects = padded.variant ? *padded.variant == 1
                           : std::ranges::any_of(padded.batch.segments, has_too_many);
}

}  // namespace abyssal
