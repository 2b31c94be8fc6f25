// A checkpoint's config.json and generation_config.json, checked and with every default filled in.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "abyssal/request.h"
#include "backend/specs.h"
#include "checkpoint/portion.h"
#include "formats/traits.h"

namespace abyssal {

constexpr int kMaxContext = 1 << 24;  // Positions are exact in float32 up to here.

struct RopeConfig {
  enum class Scaling : uint8_t { kNone, kLinear, kYarn, kLlama3 };

  int width = 0;
  RopeLayout layout = RopeLayout::kHalfSplit;
  double theta = 0;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  int original_positions = 0;
  // Pairs that turn more than `fast_turns` times over the original positions keep their frequency,
  // those under `slow_turns` are slowed by `factor`, and those between are blended.
  double fast_turns = 0;
  double slow_turns = 0;
  bool whole_pair_bounds = true;  // YaRN rounds the blend's ends outwards to whole pairs.
  double amplitude = 1;           // Multiplies cosine and sine.
  double score_factor = 1;        // Multiplies MLA's softmax scale.
  std::vector<double> divisors;   // Of each pair's frequency, if any. GGUF keeps Llama 3's so.
};

struct LatentAttentionConfig {
  int query_rank = 0;  // 0: queries are projected directly.
  int latent_rank = 0;
  int content_width = 0;  // The part of a head's key that isn't rotated.
  int value_width = 0;
  // DeepSeek's code and transformers fix this for the two inner norms, whatever rms_norm_eps says.
  float norm_epsilon = 1e-6F;
};

struct GroupedAttentionConfig {
  int kv_heads = 0;
  int head_width = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;
};

// Sparse attention. A layer without an indexer uses the selection of the last one that had.
struct IndexerConfig {
  int top_k = 0;  // 0: attention is dense.
  int heads = 0;
  int width = 0;
  RopeLayout rope_layout = RopeLayout::kHalfSplit;
  std::vector<bool> in_layer;
};

struct MoeConfig {
  int experts = 0;
  int experts_per_token = 0;
  int expert_width = 0;
  int shared_width = 0;  // All shared experts are stored as one MLP.
  RouterSpec router;
  bool router_bias = false;
};

// How the config says its tensors are stored. Each tensor's own type has the last word.
struct StorageConfig {
  WeightFormat floats = WeightFormat::kBf16;
  int fp8_block_rows = 0;  // 0: no FP8.
  int fp8_block_columns = 0;
  std::string fp8_scale_ending = "_scale_inv";  // Under either name, a scale multiplies.
  int int4_group = 0;                           // 0: no INT4.
  std::string tensor_prefix;
  bool split_latent_up = false;  // kv_b_proj is a transposed key part and a value part.
};

struct ModelConfig {
  std::string model_type;
  int vocab_size = 0;
  int hidden_size = 0;
  int heads = 0;
  int dense_width = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  bool tied_head = false;
  std::vector<bool> layer_is_moe;
  bool draft_layer = false;  // Its number is layers(), and it has experts and its own indexer.
  std::variant<LatentAttentionConfig, GroupedAttentionConfig> attention;
  RopeConfig rope;
  IndexerConfig indexer;
  MoeConfig moe;
  StorageConfig storage;
  std::vector<Token> stop_tokens;
  Sampling sampling;
  Portion portion;  // Heads and widths above are then those of this rank alone.

  int layers() const { return static_cast<int>(layer_is_moe.size()); }
  bool is_moe(int layer) const { return layer == layers() || layer_is_moe[layer]; }
  bool is_indexed(int layer) const {
    return indexer.top_k > 0 && (layer == layers() || indexer.in_layer[layer]);
  }
  const auto* latent() const { return std::get_if<LatentAttentionConfig>(&attention); }
  const auto* grouped() const { return std::get_if<GroupedAttentionConfig>(&attention); }
};

// `origin` names the text in errors.
ModelConfig parse_config(std::string_view text, const std::string& origin);
void apply_generation_config(std::string_view text, const std::string& origin, ModelConfig& config);

}  // namespace abyssal
