#include "model/partition.h"

#include <numeric>

#include "core/error.h"

namespace abyssal {
namespace {

struct Heads {
  Range queries;
  Range keys;
};

// Queries stay with their keys. With more ranks than key heads, several hold the same one and share
// out its queries.
Heads heads_of(const ModelConfig& config, const Portion& portion) {
  if (config.latent() != nullptr) return {portion.of_count(config.heads), {}};
  const int key_heads = config.grouped()->kv_heads;
  const int group = config.heads / key_heads;
  if (portion.ranks <= key_heads) {
    const Range keys = portion.of_count(key_heads);
    return {{keys.first * group, keys.count * group}, keys};
  }
  for (int key = 0;; ++key) {
    const Range holders = Portion{key, key_heads}.of_count(portion.ranks);
    if (!holders.contains(portion.rank)) continue;
    const Range queries = Portion{portion.rank - holders.first, holders.count}.of_count(group);
    return {{key * group + queries.first, queries.count}, {key, 1}};
  }
}

Range range_of(Cut cut, int size, const ModelConfig& config, const Portion& portion) {
  const auto scaled = [&](Range heads, int total) {
    return Range{size / total * heads.first, size / total * heads.count};
  };
  if (cut == Cut::kHeads) return scaled(heads_of(config, portion).queries, config.heads);
  if (cut == Cut::kKeyHeads)
    return scaled(heads_of(config, portion).keys, config.grouped()->kv_heads);
  const bool whole = cut == Cut::kNone || (cut == Cut::kExpertWidth && portion.whole_experts);
  return whole ? Range{0, size} : portion.of_width(size);
}

void require_enough(const ModelConfig& config, const Portion& portion) {
  const auto enough = [&](int count, const char* things) {
    require(count == 0 || count >= portion.ranks, "the model has ", count, ' ', things,
            ", too few for ", portion.ranks, " ranks");
  };
  const MoeConfig& moe = config.moe;
  enough(config.heads, "attention heads");
  if (portion.whole_experts) enough(moe.experts, "routed experts");
  for (const int width : {config.vocab_size, config.hidden_size, config.dense_width,
                          moe.shared_width, portion.whole_experts ? 0 : moe.expert_width}) {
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

ModelConfig narrowed(const ModelConfig& whole, const Portion& portion) {
  require_enough(whole, portion);
  ModelConfig config = whole;
  config.portion = portion;
  const Heads heads = heads_of(whole, portion);
  config.heads = heads.queries.count;
  if (auto* grouped = std::get_if<GroupedAttentionConfig>(&config.attention)) {
    grouped->kv_heads = heads.keys.count;
    grouped->output_bias &= portion.rank == 0;  // It must enter the sum once.
  }
  config.dense_width = portion.of_width(whole.dense_width).count;
  config.moe.shared_width = portion.of_width(whole.moe.shared_width).count;
  config.moe.expert_width =
      range_of(Cut::kExpertWidth, whole.moe.expert_width, whole, portion).count;
  return config;
}

WeightPlan cut_out(const WeightPlan& plan, const ModelConfig& whole, const Portion& portion) {
  WeightPlan own;
  own.label = plan.label;
  const Range experts = portion.of_experts(whole.moe.experts);
  for (PlannedWeight weight : plan.weights) {
    const WeightSpec& spec = weight.spec;
    if (spec.role == Role::kRoutedExpert && !experts.contains(spec.expert)) continue;
    Cutout& cutout = weight.cutout;
    MatrixLayout& layout = weight.layout;
    if (spec.role == Role::kLatentUp) {
      const Range heads = heads_of(whole, portion).queries;
      cutout.first_head = heads.first;
      layout.heads = heads.count;
    } else {
      layout.rows = 0;
      for (size_t i = 0; i < spec.parts.size(); ++i) {
        cutout.rows[i] = range_of(spec.parts[i].row_cut, spec.parts[i].rows, whole, portion);
        layout.rows += cutout.rows[i].count;
      }
      const Range columns = range_of(spec.column_cut, spec.columns, whole, portion);
      cutout.first_column = columns.first;
      layout.columns = columns.count;
      keep_values(layout, columns.first);
    }
    weight.offset = own.bytes;
    own.bytes += weight.bytes();
    own.weights.push_back(std::move(weight));
  }
  return own;
}

}  // namespace abyssal
