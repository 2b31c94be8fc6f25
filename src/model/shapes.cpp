#include "model/shapes.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "abyssal/info.h"
#include "core/error.h"

namespace abyssal {
namespace {

// Keys that equal their family's default are left out.
struct NamedShape {
  std::string_view name;
  std::string_view config;
  std::string_view overrides = "{}";
};

constexpr std::string_view kV3 = R"({"model_type": "deepseek_v3", "num_hidden_layers": 61,
  "first_k_dense_replace": 3, "hidden_size": 7168, "num_attention_heads": 128,
  "intermediate_size": 18432, "moe_intermediate_size": 2048, "vocab_size": 129280,
  "max_position_embeddings": 163840,
  "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                   "mscale": 1, "mscale_all_dim": 1},
  "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})";

constexpr std::array kShapes = {
    NamedShape{"deepseek-v2-lite", R"({"model_type": "deepseek_v2", "num_hidden_layers": 27,
      "first_k_dense_replace": 1, "hidden_size": 2048, "num_attention_heads": 16,
      "q_lora_rank": null, "intermediate_size": 10944, "moe_intermediate_size": 1408,
      "num_experts_per_tok": 6, "vocab_size": 102400, "max_position_embeddings": 163840,
      "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                       "mscale": 0.707, "mscale_all_dim": 0.707}})"},
    NamedShape{"deepseek-v3", kV3},
    NamedShape{"deepseek-v3.2", kV3, R"({"model_type": "deepseek_v32"})"},
    NamedShape{"deepseek-v4-flash", R"({"model_type": "deepseek_v4", "num_hidden_layers": 43,
      "hidden_size": 4096, "num_attention_heads": 64, "moe_intermediate_size": 2048,
      "vocab_size": 129280, "expert_dtype": "fp4",
      "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
        128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4],
      "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
      "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})"},
    NamedShape{"deepseek-v4.1-flash", R"({"model_type": "deepseek_v41", "num_hidden_layers": 40,
      "hidden_size": 5120, "num_attention_heads": 64, "moe_intermediate_size": 2304,
      "vocab_size": 129280, "expert_dtype": "fp4",
      "compress_ratios": [0, 0, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1,
        1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1],
      "kv_source_layer_ids": [2, 8, 14, 20], "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
      "candidate_source_layer_id": 20, "engram_layer_ids": [1, 14], "engram_vocab_size": 16000000,
      "engram_num_embeddings": [384006168, 384016682], "engram_compressed_vocab_size": 99092,
      "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
      "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}})"},
    NamedShape{"glm-4.7-flash", R"({"model_type": "glm4_moe_lite", "num_hidden_layers": 47,
      "first_k_dense_replace": 1, "hidden_size": 2048, "num_attention_heads": 20,
      "intermediate_size": 10240, "moe_intermediate_size": 1536, "vocab_size": 154880,
      "rope_theta": 1e6})"},
};

// V4.1's, which reads the last three layers.
void add_dspark(nlohmann::json& config) {
  const int layers = config["num_hidden_layers"];
  config.update(
      R"({"num_nextn_predict_layers": 3, "dspark_block_size": 5, "dspark_markov_rank": 256,
    "dspark_noise_token_id": 128799, "dspark_n_routed_experts": 128, "dspark_num_experts_per_tok": 3})"_json);
  for (int layer = std::max(layers - 3, 0); layer < layers; ++layer)
    config["dspark_target_layer_ids"].push_back(layer);
}

}  // namespace

std::vector<std::string> shape_names() {
  std::vector<std::string> names(kShapes.size());
  std::ranges::transform(kShapes, names.begin(), &NamedShape::name);
  return names;
}

std::string shape_config(const Shape& shape, bool draft_layer) {
  const auto* const found = std::ranges::find(kShapes, shape.name, &NamedShape::name);
  if (found == kShapes.end()) {
    fail("there is no shape ", quote(shape.name), "; choose from ",
         nlohmann::json(shape_names()).dump());
  }
  nlohmann::json config = nlohmann::json::parse(found->config);
  config.update(nlohmann::json::parse(found->overrides));
  if (draft_layer) config["num_nextn_predict_layers"] = 1;
  if (shape.layers) {
    const int most = config["num_hidden_layers"];
    require(*shape.layers >= 1 && *shape.layers <= most, "layers must be from 1 to ", most, " for ",
            shape.name, ", not ", *shape.layers);
    config["num_hidden_layers"] = *shape.layers;
    if (config["model_type"] == "deepseek_v4") {
      // Three layers are then one of each kind.
      nlohmann::json& ratios = config["compress_ratios"];
      if (*shape.layers < most) ratios.erase(0);
      ratios.erase(ratios.begin() + *shape.layers, ratios.end());
      config["num_hash_layers"] = std::clamp(*shape.layers / 3, 1, 3);
    } else if (config.contains("first_k_dense_replace")) {
      config["first_k_dense_replace"] =
          std::clamp<int>(*shape.layers - 1, 1, config["first_k_dense_replace"]);
    }
  }
  if (draft_layer && config["model_type"] == "deepseek_v41") add_dspark(config);
  return config.dump(2);
}

}  // namespace abyssal
