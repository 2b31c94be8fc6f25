#include "model/config.h"

#include <algorithm>

#include "checkpoint/json.h"
#include "checkpoint/quantization_scheme.h"
#include "core/error.h"

namespace abyssal {
namespace {

const Family& family_of(const Fields& fields, std::span<const Family> families) {
  std::vector<std::string_view> names(families.size());
  std::ranges::transform(families, names.begin(), &Family::model_type);
  return families[fields.choice("model_type", names)];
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
  const int layers = config.moe_layers();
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

void add_stop_tokens(const Fields& fields, std::set<Token>& tokens) {
  for (const int64_t token : fields.integers("eos_token_id", -1, INT32_MAX)) {
    if (token >= 0) tokens.insert(static_cast<Token>(token));
  }
}

}  // namespace

ModelConfig parse_config(std::string_view text, const std::string& origin,
                         std::span<const Family> families) {
  const nlohmann::json document = parse_json_object(text, origin);
  const Fields outer(document, origin);
  // Kimi K2.5 wraps a K2 text model together with a vision tower.
  const bool wrapped = outer.text("model_type") == "kimi_k25";
  const Fields given = wrapped ? outer.object("text_config") : outer;
  const Family& family = family_of(given, families);

  nlohmann::json merged = {{"rms_norm_eps", 1e-6}};
  for (const std::string_view defaults : family.defaults)
    merged.update(nlohmann::json::parse(defaults));
  merged.update(given.json());
  const Fields fields(merged, origin, wrapped ? "text_config." : "");

  ModelConfig config;
  config.model_type = family.model_type;
  config.vocab_size = fields.integer("vocab_size", 1, kMaxVocab);
  config.hidden_size = fields.integer("hidden_size", 1, kMaxHidden);
  config.dense_width = fields.integer("intermediate_size", 1, kMaxWidth);
  config.max_positions = fields.integer("max_position_embeddings", 1, kMaxContext);
  config.norm_epsilon = static_cast<float>(fields.number("rms_norm_eps", 0, 1));
  config.tied_head = fields.flag("tie_word_embeddings");
  config.layer_is_moe.resize(fields.integer("num_hidden_layers", 1, kMaxLayers));
  fields.choice("hidden_act", {"silu", "swish"}, 0);
  fields.refuse_flag("mlp_bias");

  config.attention = family.read_attention(fields, config);
  if (family.has_experts && fields.has("n_routed_experts")) read_moe(fields, config);
  // No published model has more than one draft layer, and any others would go unused.
  const nlohmann::json& draft_layers = merged["num_nextn_predict_layers"];
  config.draft_layer = config.moe.experts > 0 && draft_layers.is_number() && draft_layers > 0;
  if (wrapped) read_quantization(outer, config.storage);
  read_storage(fields, config.storage);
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
