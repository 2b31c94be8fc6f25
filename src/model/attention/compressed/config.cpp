// DeepSeek's config has `compress_ratios`, `qk_rope_head_dim` and two thetas. transformers saves
// the same as `layer_types`, `partial_rotary_factor` and `rope_parameters`.
#include "model/attention/compressed/config.h"

#include <algorithm>
#include <array>

#include "checkpoint/json.h"
#include "core/error.h"
#include "model/v4_layers.h"

namespace abyssal {
namespace {

constexpr int kMaxWindow = 4096;
constexpr int kMaxCandidateBlocks = 1 << 16;
constexpr std::array kRatios = {0, CompressedConfig::kSparseRatio, CompressedConfig::kHeavyRatio};
constexpr std::array kLayerTypes = {"sliding_attention", "compressed_sparse_attention",
                                    "heavily_compressed_attention"};

std::vector<CompressedLayer> read_own_layers(const Fields& fields, const ModelConfig& model) {
  std::vector<int> ratios;
  const std::string key = fields.has("layer_types") ? "layer_types" : "compress_ratios";
  if (fields.has("layer_types")) {
    for (const std::string& type : fields.texts(key)) {
      const size_t kind = std::ranges::find(kLayerTypes, type) - kLayerTypes.begin();
      ratios.push_back(kind < kRatios.size() ? kRatios[kind] : -1);
    }
  } else {
    for (const int64_t ratio : fields.integers(key, 0, INT32_MAX))
      ratios.push_back(static_cast<int>(ratio));
  }
  if (std::ssize(ratios) < model.layers()) fields.reject(key, "must have an entry for every layer");
  ratios.resize(model.layers() + (model.dspark ? 0 : 1));
  if (std::ranges::any_of(ratios,
                          [](int ratio) { return std::ranges::count(kRatios, ratio) == 0; }))
    fields.reject(key, "a layer must have only a window, or entries at 4:1 or 128:1");

  for (size_t kind = 1; fields.has("compress_rates") && kind < kRatios.size(); ++kind)
    fields.object("compress_rates").integer(kLayerTypes[kind], kRatios[kind], kRatios[kind], 0);
  fields.integer("compress_rate_csa", kRatios[1], kRatios[1], 0);
  fields.integer("compress_rate_hca", kRatios[2], kRatios[2], 0);

  std::vector<CompressedLayer> layers;
  for (const int ratio : ratios) {
    const bool is_sparse = ratio == CompressedConfig::kSparseRatio;
    layers.push_back({ratio, ratio > 0, is_sparse, is_sparse});
  }
  return layers;
}

std::vector<CompressedLayer> read_sharing_layers(const Fields& fields, int count) {
  const std::vector<int64_t> ratios = fields.integers("compress_ratios", 0, 2);
  if (std::ssize(ratios) < count)
    fields.reject("compress_ratios", "must have an entry for every layer");
  std::vector<CompressedLayer> layers(count);
  for (const int id : read_layer_ids(fields, "kv_source_layer_ids", count))
    layers[id].makes_entries = true;
  for (const int id : read_layer_ids(fields, "index_source_layer_ids", count))
    layers[id].selects = true;
  const int first_level = fields.integer("candidate_source_layer_id", -1, INT32_MAX, -1);

  int source_ratio = 0;
  for (int index = 0; index < count; ++index) {
    CompressedLayer& layer = layers[index];
    const auto demand = [&](bool holds, const char* key, const char* complaint) {
      if (!holds) fields.reject(key, concat("layer ", index, ' ', complaint));
    };
    layer.ratio = static_cast<int>(ratios[index]);
    layer.is_sparse = layer.ratio > 0;
    if (layer.makes_entries) source_ratio = layer.ratio;
    demand(layer.is_sparse || !layer.selects, "index_source_layer_ids", "has no entries");
    demand(layer.selects || !layer.makes_entries, "index_source_layer_ids",
           "makes entries, and so must select");
    demand(!layer.is_sparse || layer.ratio == source_ratio, "kv_source_layer_ids",
           "has no source of entries at its ratio");
    if (first_level < 0 || index < first_level) continue;
    if (index == first_level) {
      demand(layer.selects, "candidate_source_layer_id", "selects nothing");
      layer.level = CompressedLayer::Level::kFirst;
    } else {
      demand(!layer.makes_entries, "candidate_source_layer_id", "makes other entries than those");
      layer.level = CompressedLayer::Level::kSecond;
    }
  }
  return layers;
}

void read_candidates(const Fields& fields, CompressedConfig& config) {
  if (std::ranges::count(config.layers, CompressedLayer::Level::kFirst, &CompressedLayer::level) ==
      0)
    return;
  const int keys = fields.integer("candidate_block_size", 1, kMaxWindow);
  config.candidate_block_keys = keys;
  // The newest may hold only one entry, and there must always be enough to select from.
  config.candidate_blocks = fields.integer(
      "candidate_topk_blocks", 1 + ceil_div(config.index_top_k - 1, keys), kMaxCandidateBlocks);
}

void read_ropes(const Fields& fields, const ModelConfig& model, CompressedConfig& config) {
  RopeConfig& plain = config.rope;
  RopeConfig& compressed = config.compressed_rope;
  const double share = fields.number("partial_rotary_factor", 0, 1, 0.125);
  plain.width =
      read_rotary_width(fields, "qk_rope_head_dim", static_cast<int>(share * config.head_width));
  if (plain.width > config.head_width)
    fields.reject("qk_rope_head_dim", "must not exceed head_dim");
  plain.layout = RopeLayout::kInterleaved;
  compressed = plain;
  plain.theta = fields.number("rope_theta", 1.001, 1e15, 10000);
  compressed.theta = fields.number("compress_rope_theta", 1.001, 1e15);

  const auto read_scaling = [&](const Fields& scaling, RopeConfig& rope) {
    read_rope_scaling(scaling, model.max_positions, rope);
    rope.amplitude = scaling.number("attention_factor", 1e-6, 1e6, 1);  // YaRN has no mscale here.
  };
  const std::string key = fields.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  if (!fields.has(key)) return;
  const Fields given = fields.object(key);
  if (!given.has("compress")) return read_scaling(given, compressed);
  for (const auto& [name, rope] : {std::pair{"main", &plain}, {"compress", &compressed}}) {
    rope->theta = given.object(name).number("rope_theta", 1.001, 1e15);
    read_scaling(given.object(name), *rope);
  }
}

}  // namespace

CompressedConfig read_compressed_config(const Fields& fields, const ModelConfig& model,
                                        bool is_v41) {
  fields.refuse_flag("attention_bias");
  fields.integer("num_key_value_heads", 1, 1, 1);
  CompressedConfig config;
  config.is_v41 = is_v41;
  config.hidden_size = model.hidden_size;
  config.norm_epsilon = model.norm_epsilon;
  config.heads = fields.integer("num_attention_heads", 1, kMaxHeads);
  config.head_width = fields.integer("head_dim", 2, kMaxHeadWidth);
  config.query_rank = fields.integer("q_lora_rank", 1, kMaxHidden);
  config.output_groups = fields.integer("o_groups", 1, config.heads);
  if (config.heads % config.output_groups != 0)
    fields.reject("o_groups", "must divide num_attention_heads");
  config.output_rank = fields.integer("o_lora_rank", 1, kMaxWidth / config.output_groups);
  config.window = fields.integer("sliding_window", 1, kMaxWindow);
  config.model_layers = model.layers();
  config.layers =
      is_v41 ? read_sharing_layers(fields, model.layers()) : read_own_layers(fields, model);
  if (model.dspark)
    config.layers.resize(model.layers() + model.dspark->layers, {.block = model.dspark->block});
  read_ropes(fields, model, config);

  config.index_top_k = fields.integer("index_topk", 1, kMaxWidth);
  config.index_heads = fields.integer("index_n_heads", 1, kMaxIndexHeads);
  config.index_width = fields.integer("index_head_dim", config.rope.width, kMaxHeadWidth);
  read_candidates(fields, config);
  return config;
}

}  // namespace abyssal
