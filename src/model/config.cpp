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

MoeConfig ModelConfig::moe_of(int layer) const {
  MoeConfig own = moe;
  if (layer >= layers() && dspark) {
    own.experts = dspark->experts;
    own.experts_per_token = dspark->experts_per_token;
  }
  return own;
}

ModelConfig parse_config(std::string_view text, const std::string& origin,
                         std::span<const Family> families) {
  const nlohmann::json document = parse_json_object(text, origin);
  const Fields outer(document, origin);
  // Kimi K2.5 and V4.1 wrap a text model together with a vision tower.
  const bool is_kimi = outer.text("model_type") == "kimi_k25";
  const bool wrapped =
      is_kimi || (outer.text("model_type") == "deepseek_v41" && outer.has("text_config"));
  const Fields given = wrapped ? outer.object("text_config") : outer;
  const Family& family = family_of(is_kimi ? given : outer, families);

  nlohmann::json merged = {{"rms_norm_eps", 1e-6}};
  for (const std::string_view defaults : family.defaults)
    merged.update(nlohmann::json::parse(defaults));
  merged.update(given.json());
  const Fields fields(merged, origin, wrapped ? "text_config." : "");

  ModelConfig config;
  config.model_type = family.model_type;
  config.names = family.names;
  config.vocab_size = fields.integer("vocab_size", 1, kMaxVocab);
  config.hidden_size = fields.integer("hidden_size", 1, kMaxHidden);
  config.max_positions = fields.integer("max_position_embeddings", 1, kMaxContext);
  config.norm_epsilon = static_cast<float>(fields.number("rms_norm_eps", 0, 1));
  config.tied_head = fields.flag("tie_word_embeddings");
  config.layer_is_moe.resize(fields.integer("num_hidden_layers", 1, kMaxLayers));
  fields.choice("hidden_act", {"silu", "swish"}, 0);
  fields.refuse_flag("mlp_bias");

  if (family.read_layers != nullptr) family.read_layers(fields, config);
  config.attention = family.read_attention(fields, config);
  if (config.moe_layers() < config.layers())
    config.dense_width = fields.integer("intermediate_size", 1, kMaxWidth);
  // No published model has more than one layer of MTP, and any others would go unused.
  const nlohmann::json& draft_layers = merged["num_nextn_predict_layers"];
  config.draft_layer = config.dspark ? config.dspark->layers > 0
                                     : config.moe.experts > 0 && !config.shifted_reads &&
                                           draft_layers.is_number() && draft_layers > 0;
  if (wrapped) read_quantization(outer, config.storage);
  read_storage(fields, config.storage);
  if (is_kimi) config.storage.tensor_prefix = "language_model.";
  if (wrapped && !is_kimi) add_stop_tokens(outer, config.stop_tokens);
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
