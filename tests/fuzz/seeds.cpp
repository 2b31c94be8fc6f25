#include <unistd.h>

#include <fstream>

#include "fuzz.h"

namespace abyssal::fuzz {

namespace fs = std::filesystem;

std::vector<std::string> tiny_configs() {
  const std::string common = R"("num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2,
    "intermediate_size": 4, "vocab_size": 5, "max_position_embeddings": 64, "eos_token_id": [1, 2], )";
  const std::string latent =
      common + R"("first_k_dense_replace": 0, "q_lora_rank": 4, "kv_lora_rank": 6,
    "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 3, "moe_intermediate_size": 3,
    "n_routed_experts": 2, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 1, )";
  return {"{" + latent + R"("model_type": "deepseek_v32", "index_topk": 1, "index_n_heads": 3,
            "index_head_dim": 4, "index_topk_freq": 2, "rope_scaling": {"type": "yarn", "factor": 40,
            "original_max_position_embeddings": 16, "mscale": 1, "mscale_all_dim": 0.7},
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}})",
          R"({"model_type": "kimi_k25", "text_config": {)" + latent + R"("model_type": "kimi_k2",
            "mlp_layer_types": ["sparse"], "quantization_config": {"quant_method": "compressed-tensors",
            "format": "pack-quantized", "config_groups": {"group_0": {"weights": {"type": "int",
            "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": true}}}}}})",
          "{" + common + R"("model_type": "qwen3", "head_dim": 4, "num_key_value_heads": 1,
            "attention_bias": true, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500,
            "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}, "dtype": "float16"})",
          R"({"model_type": "deepseek_v4", "num_hidden_layers": 2, "compress_ratios": [4, 128, 0],
            "num_hash_layers": 1, "num_nextn_predict_layers": 1, "hidden_size": 32, "vocab_size": 5,
            "max_position_embeddings": 64, "num_attention_heads": 2, "head_dim": 4, "q_lora_rank": 3,
            "qk_rope_head_dim": 2, "o_groups": 2, "o_lora_rank": 3, "sliding_window": 5, "hc_mult": 2,
            "index_topk": 1, "index_n_heads": 2, "index_head_dim": 4, "n_routed_experts": 2,
            "num_experts_per_tok": 1, "moe_intermediate_size": 32, "expert_dtype": "fp4",
            "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 16},
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}})"};
}

const fs::path& scratch_folder() {
  static const struct Folder {
    Folder() { fs::create_directories(path); }
    ~Folder() { fs::remove_all(path); }
    fs::path path = fs::temp_directory_path() / ("abyssal-fuzz-" + std::to_string(getpid()));
  } folder;
  return folder.path;
}

int64_t& accepted() {
  static int64_t count = 0;
  return count;
}

}  // namespace abyssal::fuzz

// libFuzzer calls this first. It puts the seeds into the corpus folder, the last argument.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  if (!is_directory(corpus)) return 0;
  for (int i = 0; const std::string& seed : abyssal::fuzz::seeds()) {
    std::ofstream(corpus / ("seed-" + std::to_string(i++)), std::ios::binary) << seed;
  }
  return 0;
}
