// A small model with each kind of attention. Its heads have their real widths, which choose the
// kernels.
#include <cstdio>
#include <nlohmann/json.hpp>

#include "bench.h"
#include "checkpoint/random_source.h"
#include "core/system.h"
#include "model/weight_table.h"
#include "temporary.h"
#include "weights/converter.h"

namespace abyssal::bench {
namespace {

constexpr const char* kCommon = R"({"num_hidden_layers": 3, "hidden_size": 256, "vocab_size": 512,
  "num_attention_heads": 8, "intermediate_size": 512, "moe_intermediate_size": 128,
  "n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1,
  "q_lora_rank": 128, "index_n_heads": 8, "index_topk": 32, "o_groups": 2, "o_lora_rank": 128})";

constexpr const char* kNarrow = R"({"hidden_size": 32, "num_attention_heads": 2, "index_n_heads": 1,
  "intermediate_size": 32, "moe_intermediate_size": 32, "q_lora_rank": 32, "o_lora_rank": 32})";

constexpr const char* kFamilies[] = {
    R"({"model_type": "deepseek_v32", "first_k_dense_replace": 1})",
    R"({"model_type": "deepseek_v4", "compress_ratios": [0, 128, 4], "num_hash_layers": 1})",
    R"({"model_type": "deepseek_v41", "compress_ratios": [2, 1, 1], "kv_source_layer_ids": [0, 1],
        "index_source_layer_ids": [0, 1, 2], "candidate_source_layer_id": 1,
        "candidate_topk_blocks": 8, "engram_layer_ids": [1], "engram_vocab_size": 1000,
        "engram_num_embeddings": [30000], "engram_compressed_vocab_size": 400})",
    R"({"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 128})"};

void write_random(const std::string& config_text, WeightFormat format,
                  const std::filesystem::path& folder) {
  const ModelConfig config = parse_config(config_text, "replica");
  RandomSource source(config.storage, config.layers());
  write_converted(folder, plan_weights(weight_table(config), source, format), source,
                  {{"config.json", config_text}}, available_cores(), {});
}

}  // namespace

bool check_families(const Card& card) {
  bool passed = true;
  for (const char* family : kFamilies) {
    nlohmann::json config = nlohmann::json::parse(kCommon);
    config.update(nlohmann::json::parse(family));
    if (card.small) config.update(nlohmann::json::parse(kNarrow));
    std::printf("%s\n", config["model_type"].get<std::string>().c_str());
    const TemporaryFolder folder;
    write_random(config.dump(), WeightFormat::kF32, folder.path() / "f32");
    write_random(config.dump(), WeightFormat::kQ4, folder.path() / "q4");
    passed &= check_model(card, folder.path() / "f32", folder.path() / "q4");
  }
  return passed;
}

}  // namespace abyssal::bench
