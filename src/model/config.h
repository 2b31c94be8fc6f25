// A checkpoint's config.json and generation_config.json, checked and with every default filled in.
#pragma once

#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "abyssal/request.h"
#include "backend/specs.h"
#include "checkpoint/storage.h"
#include "weights/shard.h"

namespace abyssal {

class AttentionKind;
class Fields;

constexpr int kMaxContext = 1 << 24;  // Positions are exact in float32 up to here.

// Far above any published model, and low enough that no product of them overflows.
constexpr int kMaxLayers = 512;
constexpr int kMaxHidden = 1 << 16;
constexpr int kMaxWidth = 1 << 20;
constexpr int kMaxVocab = 1 << 22;
constexpr int kMaxHeads = 512;
constexpr int kMaxHeadWidth = 2048;
constexpr int kMaxExperts = 4096;
constexpr int kMaxExpertsInAll = 1 << 17;

struct MoeConfig {
  int experts = 0;
  int experts_per_token = 0;
  int expert_width = 0;
  int shared_width = 0;  // All shared experts are stored as one MLP.
  RouterSpec router;
  bool router_bias = false;
};

struct ModelConfig {
  std::string model_type;
  int vocab_size = 0;
  int hidden_size = 0;
  int dense_width = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  bool tied_head = false;
  std::vector<bool> layer_is_moe;
  bool draft_layer = false;  // For multi-token prediction (MTP). Its number is layers().
  std::shared_ptr<const AttentionKind> attention;
  MoeConfig moe;
  StorageConfig storage;
  std::set<Token> stop_tokens;
  Sampling sampling;
  Shard shard;  // The attention and the widths above are then those of this rank alone.

  int layers() const { return static_cast<int>(layer_is_moe.size()); }
  int all_layers() const { return layers() + (draft_layer ? 1 : 0); }
  int moe_layers() const { return static_cast<int>(std::ranges::count(layer_is_moe, true)); }
  bool is_moe(int layer) const { return layer == layers() || layer_is_moe[layer]; }
};

// What a `model_type` stands for.
struct Family {
  std::string_view model_type;
  // The fields of `model` above `attention` are already filled in, but for its experts.
  std::shared_ptr<const AttentionKind> (*read_attention)(const Fields& fields,
                                                         const ModelConfig& model);
  bool has_experts;
  // JSON objects with what an absent key means, which differs by family. Later ones count.
  std::vector<std::string_view> defaults;
};

const std::vector<Family>& published_families();

// `origin` names the text in errors.
ModelConfig parse_config(std::string_view text, const std::string& origin,
                         std::span<const Family> families = published_families());
void apply_generation_config(std::string_view text, const std::string& origin, ModelConfig& config);

}  // namespace abyssal
