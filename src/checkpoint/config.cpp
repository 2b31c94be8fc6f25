#include "checkpoint/config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/json.h"
#include "checkpoint/quantization_scheme.h"
#include "core/error.h"

namespace abyssal {
namespace {

// Far above any published model, and low enough that no product of them overflows.
constexpr int kMaxLayers = 512;
constexpr int kMaxHidden = 1 << 16;
constexpr int kMaxWidth = 1 << 20;
constexpr int kMaxVocab = 1 << 22;
constexpr int kMaxHeads = 512;
constexpr int kMaxHeadWidth = 2048;
constexpr int kMaxExperts = 4096;
constexpr int kMaxExpertsInAll = 1 << 17;

constexpr std::string_view kCommonDefaults = R"({"rms_norm_eps": 1e-6, "rope_theta": 10000,
  "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "v_head_dim": 128, "index_head_dim": 128})";

constexpr std::string_view kV3Defaults = R"({"max_position_embeddings": 4096,
  "first_k_dense_replace": 3, "n_routed_experts": 256, "num_experts_per_tok": 8,
  "n_shared_experts": 1, "n_group": 8, "topk_group": 4, "scoring_func": "sigmoid",
  "topk_method": "noaux_tc", "norm_topk_prob": true, "routed_scaling_factor": 2.5})";

enum class Layout : uint8_t { kSparseMoe, kLatentMoe, kLatentDense, kLlama, kQwen2, kQwen3 };

// An absent key means something else in each family. These are transformers' defaults.
struct Family {
  std::string_view model_type;
  Layout layout;
  std::string_view defaults;
  std::string_view overrides = "{}";
};

constexpr std::array kFamilies = {
    Family{"deepseek_v2", Layout::kLatentMoe, R"({"max_position_embeddings": 2048,
      "n_routed_experts": 64, "n_shared_experts": 2, "scoring_func": "softmax",
      "topk_method": "greedy"})"},
    Family{"deepseek_v3", Layout::kLatentMoe, kV3Defaults},
    Family{"deepseek_v32", Layout::kSparseMoe, kV3Defaults, R"({"max_position_embeddings": 163840,
      "index_n_heads": 64})"},
    Family{"glm_moe_dsa", Layout::kSparseMoe, kV3Defaults, R"({"max_position_embeddings": 202752,
      "rms_norm_eps": 1e-5, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256,
      "n_group": 1, "topk_group": 1, "index_n_heads": 32, "indexer_rope_interleave": true})"},
    Family{"kimi_k2", Layout::kLatentMoe, kV3Defaults},
    Family{"glm4_moe_lite", Layout::kLatentMoe, R"({"max_position_embeddings": 202752,
      "rms_norm_eps": 1e-5, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
      "first_k_dense_replace": 1, "n_routed_experts": 64, "num_experts_per_tok": 4,
      "n_shared_experts": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
      "norm_topk_prob": true, "routed_scaling_factor": 1.8})"},
    Family{"youtu", Layout::kLatentDense,
           R"({"max_position_embeddings": 131072, "tie_word_embeddings": true})"},
    Family{"llama", Layout::kLlama, R"({"max_position_embeddings": 2048})"},
    Family{"qwen2", Layout::kQwen2, R"({"max_position_embeddings": 32768})"},
    Family{"qwen3", Layout::kQwen3, R"({"max_position_embeddings": 32768, "head_dim": 128})"},
};

const Family& family_of(const Fields& fields) {
  std::vector<std::string_view> names(kFamilies.size());
  std::ranges::transform(kFamilies, names.begin(), &Family::model_type);
  return kFamilies[fields.choice("model_type", names)];
}

void refuse_flag(const Fields& fields, const std::string& key) {
  if (fields.flag(key)) fields.reject(key, "that is not supported");
}

int even_width(const Fields& fields, const std::string& key, std::optional<int> fallback = {}) {
  const int width = fields.integer(key, 2, kMaxHeadWidth, fallback);
  if (width % 2 != 0 || width == 0 || width > kMaxHeadWidth) {
    fields.reject(key, concat("rotary pairs need an even head width from 2 to ", kMaxHeadWidth));
  }
  return width;
}

void read_yarn(const Fields& fields, RopeConfig& rope) {
  const auto nonzero = [&](const std::string& key, double fallback) {
    const double value = fields.number(key, 0, 1e6, 0);
    return value > 0 ? value : fallback;
  };
  const auto gain = [&](double mscale) {
    return 1 + 0.1 * mscale * std::log(std::max(rope.factor, 1.0));
  };
  rope.fast_turns = nonzero("beta_fast", 32);
  rope.slow_turns = nonzero("beta_slow", 1);
  rope.whole_pair_bounds = fields.flag("truncate", true);
  const double mscale = nonzero("mscale", 0);
  const double all_dims = nonzero("mscale_all_dim", 0);
  rope.amplitude =
      fields.number("attention_factor", 1e-6, 1e6,
                    mscale > 0 && all_dims > 0 ? gain(mscale) / gain(all_dims) : gain(1));
  rope.score_factor = gain(all_dims) * gain(all_dims);
}

// Either rope_theta beside rope_scaling, or both inside rope_parameters.
void read_rope(const Fields& top, int max_positions, RopeConfig& rope) {
  rope.theta = top.number("rope_theta", 1.001, 1e15, 10000);
  top.integer("partial_rotary_factor", 1, 1, 1);
  const std::string key = top.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  if (!top.has(key)) return;
  const Fields fields = top.object(key);
  fields.integer("partial_rotary_factor", 1, 1, 1);
  rope.theta = fields.number("rope_theta", 1.001, 1e15, rope.theta);
  rope.scaling = static_cast<RopeConfig::Scaling>(fields.choice(
      fields.has("rope_type") ? "rope_type" : "type", {"default", "linear", "yarn", "llama3"}, 0));
  if (rope.scaling == RopeConfig::Scaling::kNone) return;

  rope.factor = fields.number("factor", 1e-3, 1e6);
  rope.original_positions =
      fields.integer("original_max_position_embeddings", 1, kMaxContext, max_positions);
  if (rope.scaling == RopeConfig::Scaling::kYarn) read_yarn(fields, rope);
  if (rope.scaling == RopeConfig::Scaling::kLlama3) {
    rope.slow_turns = fields.number("low_freq_factor", 1e-3, 1e6);
    rope.fast_turns = fields.number("high_freq_factor", rope.slow_turns * 1.001, 1e7);
  }
}

void read_latent_attention(const Fields& fields, ModelConfig& config) {
  refuse_flag(fields, "attention_bias");
  config.attention =
      LatentAttentionConfig{.query_rank = fields.integer("q_lora_rank", 0, kMaxHidden, 0),
                            .latent_rank = fields.integer("kv_lora_rank", 1, kMaxHeadWidth),
                            .content_width = fields.integer("qk_nope_head_dim", 1, kMaxHeadWidth),
                            .value_width = fields.integer("v_head_dim", 1, kMaxHeadWidth)};
  config.rope.width = even_width(fields, "qk_rope_head_dim");
  config.rope.layout =
      fields.flag("rope_interleave", true) ? RopeLayout::kInterleaved : RopeLayout::kHalfSplit;
}

// By a list, by a pattern of F and S, or at regular steps.
bool has_own_indexer(const Fields& fields, int layer) {
  if (fields.has("indexer_types")) {
    const std::vector<std::string> types = fields.texts("indexer_types");
    if (layer < std::ssize(types) &&
        (types[layer] == "full" || (types[layer] == "shared" && layer > 0)))
      return types[layer] == "full";
    fields.reject("indexer_types",
                  "must start with 'full' and say that or 'shared' for every layer");
  }
  if (fields.has("index_topk_pattern")) {
    const std::string pattern = fields.text("index_topk_pattern");
    if (layer < std::ssize(pattern) &&
        (pattern[layer] == 'F' || (pattern[layer] == 'S' && layer > 0)))
      return pattern[layer] == 'F';
    fields.reject("index_topk_pattern", "must start with F and have an F or an S for every layer");
  }
  const int offset = fields.integer("index_skip_topk_offset", 1, kMaxLayers, 2);
  return std::max(layer - offset + 1, 0) % fields.integer("index_topk_freq", 1, kMaxLayers, 1) == 0;
}

void read_indexer(const Fields& fields, ModelConfig& config) {
  if (config.latent()->query_rank == 0) fields.reject("q_lora_rank", "the indexer needs one");
  IndexerConfig& indexer = config.indexer;
  indexer.top_k = fields.integer("index_topk", 1, kMaxWidth, 2048);
  indexer.heads = fields.integer("index_n_heads", 1, kMaxIndexHeads);
  indexer.width = fields.integer("index_head_dim", config.rope.width, kMaxHeadWidth);
  if (fields.flag("indexer_rope_interleave")) indexer.rope_layout = RopeLayout::kInterleaved;
  for (int layer = 0; layer < config.layers(); ++layer)
    indexer.in_layer.push_back(has_own_indexer(fields, layer));
}

void read_grouped_attention(const Fields& fields, Layout layout, ModelConfig& config) {
  refuse_flag(fields, "use_sliding_window");
  const int kv_heads = fields.integer("num_key_value_heads", 1, config.heads, config.heads);
  if (config.heads % kv_heads != 0)
    fields.reject("num_key_value_heads", "must divide num_attention_heads");
  const bool bias = layout != Layout::kQwen2 && fields.flag("attention_bias");
  config.rope.width = even_width(fields, "head_dim", config.hidden_size / config.heads);
  config.attention = GroupedAttentionConfig{.kv_heads = kv_heads,
                                            .head_width = config.rope.width,
                                            .qkv_bias = bias || layout == Layout::kQwen2,
                                            .output_bias = bias,
                                            .qk_norm = layout == Layout::kQwen3};
}

void read_moe_layers(const Fields& fields, std::vector<bool>& is_moe) {
  fields.integer("moe_layer_freq", 1, 1, 1);
  if (!fields.has("mlp_layer_types")) {
    const size_t dense = fields.integer("first_k_dense_replace", 0, INT32_MAX, 0);
    for (size_t i = dense; i < is_moe.size(); ++i) is_moe[i] = true;
    return;
  }
  const std::vector<std::string> types = fields.texts("mlp_layer_types");
  for (size_t i = 0; i < is_moe.size(); ++i) {
    if (i >= types.size() || (types[i] != "dense" && types[i] != "sparse")) {
      fields.reject("mlp_layer_types", "must say 'dense' or 'sparse' for every layer");
    }
    is_moe[i] = types[i] == "sparse";
  }
}

void read_moe(const Fields& fields, ModelConfig& config) {
  read_moe_layers(fields, config.layer_is_moe);
  const auto layers =
      static_cast<int>(std::count(config.layer_is_moe.begin(), config.layer_is_moe.end(), true));
  if (layers == 0) return;

  MoeConfig& moe = config.moe;
  moe.experts =
      fields.integer("n_routed_experts", 1, std::min(kMaxExperts, kMaxExpertsInAll / layers));
  moe.expert_width = fields.integer("moe_intermediate_size", 1, kMaxHidden);
  moe.shared_width =
      moe.expert_width * fields.integer("n_shared_experts", 0, kMaxWidth / moe.expert_width, 0);

  enum Method : uint8_t { kGreedy, kGroupLimited, kBiased };
  const int method = fields.choice("topk_method", {"greedy", "group_limited_greedy", "noaux_tc"});
  RouterSpec& router = moe.router;
  moe.router_bias = method == kBiased;
  router.keys_per_group_score = method == kBiased ? 2 : 1;
  router.scoring =
      static_cast<RouterSpec::Scoring>(fields.choice("scoring_func", {"softmax", "sigmoid"}));
  router.scale = static_cast<float>(fields.number("routed_scaling_factor", 0, 1e6, 1));
  router.normalize = fields.flag("norm_topk_prob");
  if (router.normalize && config.model_type == "deepseek_v2") {
    fields.reject("norm_topk_prob", "implementations of deepseek_v2 disagree on what that means");
  }
  if (method != kGreedy) {
    router.groups =
        fields.integer("n_group", 1, std::max(moe.experts / router.keys_per_group_score, 1), 1);
    if (moe.experts % router.groups != 0) fields.reject("n_group", "must divide n_routed_experts");
    router.groups_kept = fields.integer("topk_group", 1, router.groups, router.groups);
  }
  moe.experts_per_token =
      fields.integer("num_experts_per_tok", 1, moe.experts / router.groups * router.groups_kept);
}

void read_storage(const Fields& fields, StorageConfig& storage) {
  const std::string dtype = fields.text(fields.has("dtype") ? "dtype" : "torch_dtype", "");
  if (dtype == "float32") storage.floats = WeightFormat::kF32;
  if (dtype == "float16") storage.floats = WeightFormat::kF16;
  read_quantization(fields, storage);
}

// What a GGUF file can say and a published config can't.
void read_gguf_extras(const Fields& fields, ModelConfig& config) {
  config.storage.split_latent_up = fields.flag("split_kv_b");
  if (fields.flag("interleaved_rope")) config.rope.layout = RopeLayout::kInterleaved;
  config.rope.divisors = fields.numbers("rope_freqs", 1e-6, 1e9);
  if (fields.has("rope_freqs") && std::ssize(config.rope.divisors) != config.rope.width / 2)
    fields.reject("rope_freqs", "must have a number for each rotary pair");
}

void add_stop_tokens(const Fields& fields, std::vector<Token>& tokens) {
  for (const int64_t token : fields.integers("eos_token_id", -1, INT32_MAX)) {
    if (token >= 0) tokens.push_back(static_cast<Token>(token));
  }
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
}

}  // namespace

ModelConfig parse_config(std::string_view text, const std::string& origin) {
  const nlohmann::json document = parse_json_object(text, origin);
  const Fields outer(document, origin);
  // Kimi K2.5 wraps a K2 text model together with a vision tower.
  const bool wrapped = outer.text("model_type") == "kimi_k25";
  const Fields given = wrapped ? outer.object("text_config") : outer;
  const Family& family = family_of(given);

  nlohmann::json merged = nlohmann::json::parse(kCommonDefaults);
  merged.update(nlohmann::json::parse(family.defaults));
  merged.update(nlohmann::json::parse(family.overrides));
  merged.update(given.json());
  const Fields fields(merged, origin, wrapped ? "text_config." : "");

  ModelConfig config;
  config.model_type = family.model_type;
  config.vocab_size = fields.integer("vocab_size", 1, kMaxVocab);
  config.hidden_size = fields.integer("hidden_size", 1, kMaxHidden);
  config.heads = fields.integer("num_attention_heads", 1, kMaxHeads);
  config.dense_width = fields.integer("intermediate_size", 1, kMaxWidth);
  config.max_positions = fields.integer("max_position_embeddings", 1, kMaxContext);
  config.norm_epsilon = static_cast<float>(fields.number("rms_norm_eps", 0, 1));
  config.tied_head = fields.flag("tie_word_embeddings");
  config.layer_is_moe.resize(fields.integer("num_hidden_layers", 1, kMaxLayers));
  fields.choice("hidden_act", {"silu", "swish"}, 0);
  refuse_flag(fields, "mlp_bias");

  const bool moe = family.layout == Layout::kSparseMoe || family.layout == Layout::kLatentMoe;
  if (moe || family.layout == Layout::kLatentDense) {
    read_latent_attention(fields, config);
  } else {
    read_grouped_attention(fields, family.layout, config);
  }
  if (family.layout == Layout::kSparseMoe) read_indexer(fields, config);
  if (moe && fields.has("n_routed_experts")) read_moe(fields, config);
  // No published model has more than one draft layer, and any others would go unused.
  const nlohmann::json& draft_layers = merged["num_nextn_predict_layers"];
  config.draft_layer = config.moe.experts > 0 && draft_layers.is_number() && draft_layers > 0;
  read_rope(fields, config.max_positions, config.rope);
  if (wrapped) read_quantization(outer, config.storage);
  read_storage(fields, config.storage);
  if (fields.has("gguf")) read_gguf_extras(fields.object("gguf"), config);
  if (wrapped) config.storage.tensor_prefix = "language_model.";
  add_stop_tokens(fields, config.stop_tokens);
  return config;
}

void apply_generation_config(std::string_view text, const std::string& origin,
                             ModelConfig& config) {
  const nlohmann::json document = parse_json_object(text, origin);
  const Fields fields(document, origin);
  add_stop_tokens(fields, config.stop_tokens);

  const auto number = [&](const std::string& key, double least, double most) {
    return fields.has(key) ? std::optional<float>(fields.number(key, least, most)) : std::nullopt;
  };
  Sampling& sampling = config.sampling;
  // Some checkpoints give a temperature and leave do_sample out; their authors mean it to be used.
  if (fields.flag("do_sample", fields.has("temperature"))) {
    sampling.temperature = number("temperature", 0, 1e6).value_or(1);
  }
  if (fields.has("top_k")) sampling.top_k = std::max(fields.integer("top_k", -1, INT32_MAX), 0);
  sampling.top_p = number("top_p", 0, 1);
  sampling.min_p = number("min_p", 0, 1);
  sampling.repetition_penalty = number("repetition_penalty", 1e-6, 1e6);
}

}  // namespace abyssal
