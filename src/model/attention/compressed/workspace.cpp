#include "model/attention/compressed/workspace.h"

#include <algorithm>

#include "model/attention/compressed/block.h"

namespace abyssal {

CompressedWorkspace::CompressedWorkspace(const CompressedConfig& config, Arena& arena)
    : config(config) {
  for (const CompressedLayer& layer : config.layers) {
    const int ratio = layer.ratio;
    rotations.try_emplace(ratio, ratio == 0 ? config.rope : config.compressed_rope, ratio, arena);
  }
  projected = arena.per_row(config.query_rank + config.head_width);
  heads = arena.per_row(config.query_width());
  grouped = arena.per_row(config.output_groups * config.output_rank);

  const int widest = std::max(config.head_width, config.index_width);
  compressor_inputs =
      arena.per_row(2 * CompressedConfig::groups_pooled(CompressedConfig::kSparseRatio) * widest);
  entries = arena.per_row(config.head_width);

  index_keys = arena.per_row(config.index_width);
  index_queries = arena.per_row(config.index_heads * config.index_width);
  index_head_weights = arena.per_row(config.index_heads);
  selections = arena.per_batch_row<int32_t>(config.index_top_k);
  candidate_blocks = arena.per_batch_row<int32_t>(config.candidate_blocks);
}

std::unique_ptr<AttentionBlock> CompressedWorkspace::make_block(int layer, const Loader& weights,
                                                                std::span<KvCache* const> caches) {
  const CompressedLayer& own = config.layers[layer];
  auto next = caches.begin() + 1;
  const auto take_if = [&](bool has) { return has ? *next++ : nullptr; };
  if (own.makes_entries) {
    source = {.entries = take_if(true),
              .entry_inputs = take_if(own.ratio > 1),
              .keys = take_if(own.makes_keys()),
              .key_inputs = take_if(own.makes_keys() && !config.is_v41)};
  }
  CompressedCaches seen = own.ratio > 0 ? source : CompressedCaches();
  seen.window = caches[0];
  return std::make_unique<CompressedBlock>(*this, own, weights, seen);
}

void CompressedWorkspace::prepare(Device& device, const PaddedBatch& padded) {
  for (auto& [ratio, own] : rotations) {
    own.forward.prepare(device, padded);
    own.back.prepare(device, padded);
    if (ratio > 0) own.entry.prepare(device, padded);
  }
  first_row = padded.first_row;
  int longest = 0;
  for (const Segment& segment : padded.batch.segments)
    longest = std::max(longest, segment.length());
  const auto has_too_many = [&](const CompressedLayer& layer) {
    return layer.is_sparse && longest / layer.ratio > config.index_top_k;
  };
  selects =
      padded.variant ? *padded.variant == 1 : std::ranges::any_of(config.layers, has_too_many);
}

}  // namespace abyssal
