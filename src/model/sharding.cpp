#include "model/sharding.h"

#include <numeric>

#include "core/error.h"
#include "model/attention/kind.h"

namespace abyssal {
namespace {

Range range_of(ShardAxis axis, int size, const ModelConfig& config, const Shard& shard) {
  if (axis == ShardAxis::kHeads || axis == ShardAxis::kKeyHeads)
    return config.attention->held(axis, size, shard);
  const bool whole =
      axis == ShardAxis::kNone || (axis == ShardAxis::kExpertWidth && shard.whole_experts);
  return whole ? Range{0, size} : shard.of_width(size);
}

void require_enough(const ModelConfig& config, const Shard& shard) {
  const auto enough = [&](int count, const char* things) {
    require(count == 0 || count >= shard.ranks, "the model has ", count, ' ', things,
            ", too few for ", shard.ranks, " ranks");
  };
  const MoeConfig& moe = config.moe;
  enough(config.attention->heads(), "attention heads");
  if (shard.whole_experts) enough(config.moe_of(config.all_layers() - 1).experts, "routed experts");
  for (const int width :
       {config.vocab_size, config.hidden_size, config.dense_width, moe.shared_width,
        shard.whole_experts ? 0 : moe.expert_width, config.engram.width()}) {
    enough(width, "rows in one of its matrices");
  }
}

// A cut inside a block must leave every value as it is.
void keep_values(MatrixLayout& layout, int first_column) {
  if (layout.format == WeightFormat::kFp8 || has_block_groups(layout.format))
    layout.scale_group = std::gcd(layout.scale_group, first_column);
  if (is_integer(layout.format) && first_column % kBlockColumns != 0)
    layout.format = WeightFormat::kF32;
}

}  // namespace

ModelConfig shard_config(const ModelConfig& whole, const Shard& shard) {
  require_enough(whole, shard);
  ModelConfig config = whole;
  config.shard = shard;
  config.attention = whole.attention->shard(shard);
  config.dense_width = shard.of_width(whole.dense_width).count;
  config.moe.shared_width = shard.of_width(whole.moe.shared_width).count;
  config.moe.expert_width =
      range_of(ShardAxis::kExpertWidth, whole.moe.expert_width, whole, shard).count;
  return config;
}

WeightPlan shard_weights(WeightPlan plan, const ModelConfig& whole, const Shard& shard) {
  if (shard.ranks == 1) return plan;
  WeightPlan own;
  own.label = plan.label;
  own.is_shard = true;
  for (PlannedWeight& weight : plan.weights) {
    const WeightSpec& spec = weight.spec;
    if (spec.role == Role::kRoutedExpert &&
        !shard.of_experts(whole.moe_of(spec.layer).experts).contains(spec.expert))
      continue;
    ShardSlice& slice = weight.shard;
    MatrixLayout& layout = weight.layout;
    if (spec.role == Role::kPerHead) {
      const Range heads = whole.attention->held(ShardAxis::kHeads, spec.heads, shard);
      slice.first_head = heads.first;
      layout.heads = heads.count;
    } else {
      layout.rows = 0;
      for (size_t i = 0; i < spec.parts.size(); ++i) {
        slice.rows[i] = range_of(spec.parts[i].row_axis, spec.parts[i].rows, whole, shard);
        layout.rows += slice.rows[i].count;
      }
      const Range columns = range_of(spec.column_axis, spec.columns, whole, shard);
      slice.first_column = columns.first;
      layout.columns = columns.count;
      keep_values(layout, columns.first);
    }
    own.bytes += weight.bytes();
    own.weights.push_back(std::move(weight));
  }
  return own;
}

}  // namespace abyssal
