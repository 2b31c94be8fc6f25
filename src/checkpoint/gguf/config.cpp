#include <algorithm>

#include "checkpoint/gguf/release.h"
#include "checkpoint/gguf/side_files.h"
#include "checkpoint/gguf/tensor_names.h"
#include "checkpoint/gguf/v41_config.h"
#include "checkpoint/gguf/v41_layout.h"
#include "checkpoint/gguf/v4_config.h"
#include "checkpoint/json.h"
#include "core/error.h"

namespace abyssal::gguf {
namespace {

using Json = nlohmann::json;

constexpr int kMost = 1 << 24;  // parse_config() has the real limits.

enum Architecture : uint8_t {
  kDeepseek2,
  kGlmLite,
  kDeepseek32,
  kGlmDsa,
  kDeepseek4,
  kDeepseek41,
  kLlama,
  kQwen2,
  kQwen3
};

// Reads the keys under an architecture's name, and writes those of config.json.
class Translator {
 public:
  explicit Translator(Source& source)
      : source_(source),
        archive_(source.archive()),
        keys_(archive_.keys(), archive_.name()),
        architecture_(static_cast<Architecture>(keys_.choice(
            "general.architecture", {"deepseek2", "glm4moelite", "deepseek32", "glm-dsa",
                                     "deepseek4", "deepseek41", "llama", "qwen2", "qwen3"}))),
        prefix_(keys_.text("general.architecture") + ".") {}

  Json translate(bool whole, std::optional<double> beta_fast) {
    refuse_other_v41_layouts(archive_);
    if (is_v41_of_ds4(archive_)) {
      config_ = v41_config_of_ds4(archive_);
    } else {
      add_keys(whole);
    }
    config_["eos_token_id"] = stop_tokens(archive_);
    settle_beta_fast(whole, beta_fast);
    refuse_unknown_tensors(archive_);
    return config_;
  }

 private:
  void add_keys(bool whole) {
    add_common();
    if (architecture_ >= kLlama) {
      add_grouped_attention(whole);
    } else if (architecture_ == kDeepseek4) {
      add_v4_config(archive_, layers_, config_);
    } else if (architecture_ == kDeepseek41) {
      add_v41_config(archive_, layers_, config_);
    } else {
      add_latent_attention();
      add_experts();
    }
    if (architecture_ == kDeepseek32 || architecture_ == kGlmDsa) add_indexer();
    if (!is_like_v4()) config_["intermediate_size"] = integer("feed_forward_length");
    add_rope_scaling();
  }

  bool is_like_v4() const { return architecture_ == kDeepseek4 || architecture_ == kDeepseek41; }
  int integer(const std::string& key, std::optional<int> fallback = {}) const {
    return keys_.integer(prefix_ + key, 0, kMost, fallback);
  }
  double number(const std::string& key, std::optional<double> fallback = {}) const {
    return keys_.number(prefix_ + key, 0, 1e15, fallback);
  }
  bool has(const std::string& key) const { return keys_.has(prefix_ + key); }
  bool has_tensor(const std::string& name) const { return archive_.find(name) != nullptr; }
  void refuse(const std::string& key) const {
    if (number(key, 0) != 0) keys_.reject(prefix_ + key, "that is not supported");
  }

  bool has_block(int block) const { return archive_.has_under(concat("blk.", block, '.')); }
  bool is_draft(int block) const { return archive_.has_under(concat("blk.", block, ".nextn.")); }

  // Converters differ on whether block_count includes draft layers, and on whether those are kept.
  void count_layers() {
    const int blocks = keys_.integer(prefix_ + "block_count", 1, kMost);
    const int drafts = integer("nextn_predict_layers", 0);
    layers_ = std::max(blocks - std::max(drafts, 1), 1);
    while (layers_ < blocks && !is_draft(layers_) && (drafts == 0 || has_block(layers_))) ++layers_;
    if (has_block(layers_) && !is_draft(layers_))
      keys_.reject(prefix_ + "block_count", concat("there are tensors named blk.", layers_));
    if (is_draft(layers_ - 1))
      keys_.reject(prefix_ + "nextn_predict_layers",
                   concat("blk.", layers_ - 1, " is a draft layer"));
  }

  void add_common() {
    const TensorInfo* embedding = archive_.find("token_embd.weight");
    if (embedding == nullptr) fail(archive_.name(), " has no tensor 'token_embd.weight'");
    count_layers();
    config_ = {{"vocab_size", embedding->extents[1]},
               {"num_hidden_layers", layers_},
               {"num_nextn_predict_layers", is_draft(layers_) ? 1 : 0},
               {"hidden_size", integer("embedding_length")},
               {"num_attention_heads", keys_.integer(prefix_ + "attention.head_count", 1, kMost)},
               {"max_position_embeddings", integer("context_length")},
               {"rms_norm_eps", number("attention.layer_norm_rms_epsilon")},
               {"rope_theta", number("rope.freq_base", 10000)},
               {"tie_word_embeddings", !has_tensor("output.weight")},
               {"attention_bias", has_tensor("blk.0.attn_output.bias")}};
    refuse("attention.temperature_scale");
    keys_.number(prefix_ + "rope.scaling.attn_factor", 1, 1, 1);
    if (keys_.has("prism.hadamard.version"))
      keys_.reject("prism.hadamard.version", "rotated weights are not supported");
  }

  void add_grouped_attention(bool whole) {
    refuse("expert_count");
    const int heads = config_["num_attention_heads"];
    const int width = integer("attention.key_length", integer("embedding_length") / heads);
    keys_.integer(prefix_ + "rope.dimension_count", width, width, width);
    config_["model_type"] = keys_.text("general.architecture");
    config_["num_key_value_heads"] = integer("attention.head_count_kv", heads);
    config_["head_dim"] = width;
    if (architecture_ != kQwen2 && has_tensor("blk.0.attn_q.bias"))
      config_["attention_bias"] = true;
    // llama.cpp's converter reorders the rows of Llama's queries and keys.
    config_["gguf"]["interleaved_rope"] = architecture_ == kLlama;
    if (whole && has_tensor("rope_freqs.weight")) {
      const auto reader = source_.open({"rope_freqs.weight", width / 2}, Role::kVector);
      std::vector<float> divisors(width / 2);
      ReadBuffer buffer;
      reader->read(buffer, 0, width / 2, divisors.data(), nullptr);
      config_["gguf"]["rope_freqs"] = divisors;
    }
  }

  // Newer files also give the widths of the absorbed form: llama.cpp's under the old keys, and
  // ollama's under the new ones.
  void add_latent_attention() {
    const int rotary = integer("rope.dimension_count");
    const int rank = integer("attention.kv_lora_rank");
    const bool absorbed = integer("attention.key_length_mla", rank + rotary) == rank + rotary &&
                          integer("attention.value_length_mla", rank) == rank;
    const std::string form = absorbed ? "" : "_mla";
    config_["qk_rope_head_dim"] = rotary;
    config_["qk_nope_head_dim"] = integer("attention.key_length" + form) - rotary;
    config_["v_head_dim"] = integer("attention.value_length" + form);
    config_["kv_lora_rank"] = rank;
    config_["q_lora_rank"] =
        has_tensor("blk.0.attn_q.weight") ? 0 : integer("attention.q_lora_rank");
    // Of a file with both, the split one has the key part as decoding reads it.
    config_["gguf"]["split_kv_b"] = has_tensor("blk.0.attn_k_b.weight");
  }

  void add_experts() {
    const int experts = integer("expert_count", 0);
    const int dense = experts == 0 ? layers_ : integer("leading_dense_block_count", 0);
    config_["first_k_dense_replace"] = dense;
    config_["model_type"] = "youtu";
    if (experts == 0) return;

    // Early files lack the key. Every model with a bias scores by sigmoid.
    const bool biased = has_tensor(concat("blk.", dense, ".exp_probs_b.bias"));
    const int gating = keys_.integer(prefix_ + "expert_gating_func", 0, 2, 0);
    const bool sigmoid = gating == 0 ? biased : gating == 2;
    const bool normalized = keys_.flag(prefix_ + "expert_weights_norm");
    const double scale = number("expert_weights_scale", 0);
    // Nor do they say that these two shapes, V3's and V2's, route through groups.
    const bool is_v3 = experts == 256 && layers_ == 61 && integer("embedding_length") == 7168;
    const bool is_v2 = experts == 160 && layers_ == 60 && integer("embedding_length") == 5120;
    const int groups = std::max(integer("expert_group_count", is_v3 || is_v2 ? 8 : 1), 1);
    config_.update(
        {{"model_type", sigmoid || normalized ? "deepseek_v3" : "deepseek_v2"},
         {"n_routed_experts", experts},
         {"num_experts_per_tok", integer("expert_used_count")},
         {"moe_intermediate_size", integer("expert_feed_forward_length")},
         {"n_shared_experts", integer("expert_shared_count")},
         {"scoring_func", sigmoid ? "sigmoid" : "softmax"},
         {"topk_method", biased       ? "noaux_tc"
                         : groups > 1 ? "group_limited_greedy"
                                      : "greedy"},
         {"n_group", groups},
         {"topk_group", groups == 1 ? 1 : integer("expert_group_used_count", is_v2 ? 3 : 4)},
         {"norm_topk_prob", normalized},
         {"routed_scaling_factor", scale == 0 ? 1 : scale}});
  }

  void add_indexer() {
    config_.update({{"model_type", architecture_ == kGlmDsa ? "glm_moe_dsa" : "deepseek_v32"},
                    {"index_n_heads", integer("attention.indexer.head_count")},
                    {"index_head_dim", integer("attention.indexer.key_length")},
                    {"index_topk", integer("attention.indexer.top_k")}});
    if (has("attention.indexer.types")) {
      for (const Json& full : archive_.keys()[prefix_ + "attention.indexer.types"])
        config_["indexer_types"].push_back(full == false || full == 0 ? "shared" : "full");
    } else if (architecture_ == kGlmDsa && integer("context_length") >= 1 << 20) {
      // GLM-5.2, written before there was such a key.
      config_.update({{"index_topk_freq", 4}, {"index_skip_topk_offset", 3}});
    }
  }

  void add_rope_scaling() {
    const std::string type = prefix_ + "rope.scaling.type";
    const double factor = number("rope.scaling.factor", number("rope.scale_linear", 0));
    if (keys_.choice(type, {"none", "linear", "yarn"}, 1) == 0 || factor == 0) return;
    Json& scaling = config_["rope_scaling"];
    scaling = {{"type", keys_.text(type, is_like_v4() ? "yarn" : "linear")},
               {"factor", factor},
               {"truncate", keys_.flag(prefix_ + "rope.scaling.yarn_truncate", true)}};
    // yarn_attn_factor is left out: it may hold a key of vLLM's, and llama.cpp ignores it too.
    for (const auto& [ours, theirs] :
         {std::pair{"original_max_position_embeddings", "original_context_length"},
          {"beta_fast", "yarn_beta_fast"},
          {"beta_slow", "yarn_beta_slow"}}) {
      const std::string key = concat("rope.scaling.", theirs);
      if (has(key)) scaling[ours] = number(key);
    }
    // A tenth of mscale_all_dim. GGUF has no mscale, which equals it in every published model.
    if (const double tenth = number("rope.scaling.yarn_log_multiplier", 0); tenth > 0)
      scaling["mscale"] = scaling["mscale_all_dim"] = 10 * tenth;
  }

  // Early files have no key for it.
  void settle_beta_fast(bool whole, std::optional<double> value) {
    if (!config_.contains("rope_scaling") || config_["rope_scaling"]["type"] != "yarn") {
      require(!value, "yarn_beta_fast is given, but ", archive_.name(), " does not use YaRN");
      return;
    }
    Json& scaling = config_["rope_scaling"];
    if (value) scaling["beta_fast"] = *value;
    if (scaling.contains("beta_fast")) return;
    const std::optional<int> published = published_beta_fast(archive_);
    require(published || !whole, archive_.name(),
            " says neither which Kimi it is nor how its YaRN ramps: give --yarn-beta-fast 1 for "
            "K2-Instruct-0905 and K2-Thinking, or 32 for K2.5 and later");
    if (published) scaling["beta_fast"] = *published;
  }

  Source& source_;
  const Archive& archive_;
  Fields keys_;
  Architecture architecture_;
  std::string prefix_;
  int layers_ = 0;
  Json config_;
};

// llama.cpp's MTP files keep their model's architecture. ds4's and DSpark's have their own.
void refuse_drafter(const Archive& archive) {
  const auto is_of_draft_layer = [](const auto& tensor) {
    return tensor.first.starts_with(kOwnDraftPrefix) ||
           tensor.first.find(".nextn.") != std::string::npos;
  };
  const bool is_drafter =
      Fields(archive.keys(), archive.name()).text("general.architecture") == "dflash" ||
      (!archive.has_under("blk.0.") && std::ranges::any_of(archive.tensors(), is_of_draft_layer));
  require(!is_drafter, archive.name(),
          " holds only a drafter, which can't run alone: name the model's own file");
}

}  // namespace

std::string config_file(Source& source, bool whole, std::optional<double> beta_fast) {
  refuse_drafter(source.archive());
  return to_text(Translator(source).translate(whole, beta_fast));
}

std::string generation_config_file(const Archive& archive) {
  const Fields keys(archive.keys(), archive.name());
  Json defaults = keys.has("general.sampling.temp") ? Json::object() : advised_sampling(archive);
  for (const auto& [ours, theirs] : {std::pair{"temperature", "temp"},
                                     {"top_k", "top_k"},
                                     {"top_p", "top_p"},
                                     {"min_p", "min_p"},
                                     {"repetition_penalty", "penalty_repeat"}}) {
    const std::string key = concat("general.sampling.", theirs);
    if (keys.has(key)) defaults[ours] = keys.number(key, -1, INT32_MAX);
  }
  if (defaults.value("repetition_penalty", 1.0) <= 0) defaults.erase("repetition_penalty");
  return to_text(defaults);
}

}  // namespace abyssal::gguf
