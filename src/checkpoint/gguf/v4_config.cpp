#include "checkpoint/gguf/v4_config.h"

#include <algorithm>

#include "checkpoint/gguf/release.h"
#include "checkpoint/gguf/tensor_names.h"
#include "checkpoint/json.h"
#include "core/error.h"

namespace abyssal::gguf {
namespace {

constexpr int kSqrtSoftplusGating = 4;
constexpr int kDsparkLayers = 3;
constexpr int kDsparkBlockSize = 5;

// config.json's keys and GGUF's.
constexpr std::pair<const char*, const char*> kV4Integers[] = {
    {"head_dim", "attention.key_length"},
    {"qk_rope_head_dim", "rope.dimension_count"},
    {"q_lora_rank", "attention.q_lora_rank"},
    {"o_groups", "attention.output_group_count"},
    {"o_lora_rank", "attention.output_lora_rank"},
    {"sliding_window", "attention.sliding_window"},
    {"index_n_heads", "attention.indexer.head_count"},
    {"index_head_dim", "attention.indexer.key_length"},
    {"index_topk", "attention.indexer.top_k"},
    {"n_routed_experts", "expert_count"},
    {"num_experts_per_tok", "expert_used_count"},
    {"n_shared_experts", "expert_shared_count"},
    {"moe_intermediate_size", "expert_feed_forward_length"},
    {"hc_mult", "hyper_connection.count"},
    {"hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"},
};
constexpr std::pair<const char*, const char*> kV4Numbers[] = {
    {"compress_rope_theta", "attention.compress_rope_freq_base"},
    {"routed_scaling_factor", "expert_weights_scale"},
    {"hc_eps", "hyper_connection.epsilon"},
};

std::string v4_key(const Fields& keys, std::string_view name) {
  return concat(keys.text("general.architecture"), '.', name);
}

// Early files lack this key and the next. In the others, no tensor may go unused.
std::vector<int64_t> compress_ratios(const Archive& archive, const Fields& keys, int layers) {
  const std::string key = v4_key(keys, "attention.compress_ratios");
  std::vector<int64_t> ratios = keys.integers(key, 0, INT32_MAX);
  for (int layer = 0; layer < layers && archive.has_under(concat("blk.", layer, '.')); ++layer) {
    const int shown = layer_has(archive, layer, "attn.indexer.wq_b")     ? 4
                      : layer_has(archive, layer, "attn.compressor.wkv") ? 128
                                                                         : 0;
    if (!keys.has(key)) ratios.push_back(shown);
    if (layer >= std::ssize(ratios)) keys.reject(key, "must have an entry for every layer");
    if (shown != 0 && ratios[layer] != shown && ratios[layer] != 4)
      keys.reject(key, concat("blk.", layer, " has the tensors of ", shown, ":1"));
  }
  return ratios;
}

int hash_layer_count(const Archive& archive, const Fields& keys, int layers) {
  int shown = 0;
  while (shown < layers && layer_has(archive, shown, "ffn.gate.tid2eid")) ++shown;
  const std::string key = v4_key(keys, "hash_layer_count");
  const int count = keys.integer(key, 0, INT32_MAX, shown);
  if (count < shown) keys.reject(key, concat("blk.", count, " has a table of experts"));
  return count;
}

// Each key has a number for each layer, or one for all.
double swiglu_limit(const Fields& keys) {
  const std::string routed = v4_key(keys, "swiglu_clamp_exp");
  const std::vector<double> first = keys.numbers(routed, 1e-6, 1e30);
  if (first.empty()) keys.reject(routed, "must give the experts' limit");
  for (const std::string& key : {routed, v4_key(keys, "swiglu_clamp_shexp")}) {
    const std::vector<double> limits = keys.numbers(key, 0, 1e30);
    if (std::ranges::count(limits, first[0]) != std::ssize(limits))
      keys.reject(key, concat("every expert in every layer must have one limit, ", first[0]));
  }
  return first[0];
}

}  // namespace

void add_v4_sizes(const Archive& archive, int layers, nlohmann::json& config) {
  const Fields keys(archive.keys(), archive.name());
  for (const auto& [ours, theirs] : kV4Integers)
    config[ours] = keys.integer(v4_key(keys, theirs), 0, INT32_MAX);
  for (const auto& [ours, theirs] : kV4Numbers)
    config[ours] = keys.number(v4_key(keys, theirs), 0, 1e15);
  const int width = config["head_dim"];
  keys.integer(v4_key(keys, "attention.value_length"), width, width, width);
  keys.integer(v4_key(keys, "attention.head_count_kv"), 1, 1, 1);
  keys.integer(v4_key(keys, "expert_group_count"), 0, 1, 0);
  keys.integer(v4_key(keys, "expert_gating_func"), kSqrtSoftplusGating, kSqrtSoftplusGating,
               kSqrtSoftplusGating);
  config["norm_topk_prob"] = keys.flag(v4_key(keys, "expert_weights_norm"), true);
  config["swiglu_limit"] = swiglu_limit(keys);
  // Converters drop DSpark, but keep the ratios of its layers.
  const auto ratios = keys.integers(v4_key(keys, "attention.compress_ratios"), 0, INT32_MAX);
  if (std::ssize(ratios) == layers + kDsparkLayers) config["dspark_block_size"] = kDsparkBlockSize;
}

void add_v4_config(const Archive& archive, int layers, nlohmann::json& config) {
  add_v4_sizes(archive, layers, config);
  const Fields keys(archive.keys(), archive.name());
  config.update({{"model_type", "deepseek_v4"},
                 {"compress_ratios", compress_ratios(archive, keys, layers)},
                 {"num_hash_layers", hash_layer_count(archive, keys, layers)}});
  if (archive.has_under(kOwnDraftPrefix)) config["num_nextn_predict_layers"] = 1;
  if (config["num_nextn_predict_layers"] == 1) config["gguf"]["draft_layer"] = true;
  if (is_named(archive, "0731")) config["dspark_block_size"] = kDsparkBlockSize;
}

}  // namespace abyssal::gguf
