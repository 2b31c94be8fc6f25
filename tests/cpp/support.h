#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "abyssal/error.h"

namespace abyssal {

// A small V3.2 whose sizes are no multiples of a vector. It turns sparse after 128 tokens.
constexpr const char* kTinyConfig = R"({"model_type": "deepseek_v32", "num_hidden_layers": 3,
  "first_k_dense_replace": 1, "hidden_size": 72, "num_attention_heads": 5, "q_lora_rank": 40,
  "kv_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20,
  "intermediate_size": 100, "moe_intermediate_size": 48, "n_routed_experts": 8, "n_group": 2,
  "topk_group": 1, "num_experts_per_tok": 2, "vocab_size": 101,
  "index_topk": 128, "index_n_heads": 6, "index_head_dim": 24, "index_topk_pattern": "FSF"})";

// What makes a V4 of that: every kind of layer, and an indexer that drops entries from token 68 on.
constexpr const char* kTinyV4Changes = R"({"model_type": "deepseek_v4", "num_attention_heads": 6,
  "compress_ratios": [0, 128, 4], "head_dim": 64, "qk_rope_head_dim": 32, "o_groups": 2,
  "o_lora_rank": 20, "index_topk": 16, "index_head_dim": 40, "n_group": 1, "num_hash_layers": 1,
  "swiglu_limit": 1})";

// To go with those: DSpark in place of V4's draft layer, or V4.1 with its own.
constexpr const char* kTinyDsparkChanges = R"({"compress_ratios": [0, 128, 4, 0, 0],
  "dspark_block_size": 5, "dspark_noise_token_id": 7, "dspark_markov_rank": 12,
  "dspark_target_layer_ids": [1, 2]})";
constexpr const char* kTinyV41Changes = R"({"model_type": "deepseek_v41", "num_hash_layers": 0,
  "num_hidden_layers": 4, "compress_ratios": [2, 2, 1, 1], "kv_source_layer_ids": [0, 2],
  "index_source_layer_ids": [0, 2, 3], "candidate_source_layer_id": 2, "candidate_topk_blocks": 5,
  "engram_layer_ids": [0, 2], "engram_vocab_size": 1000, "engram_num_embeddings": [7000, 7000],
  "engram_n_heads": 2, "engram_head_dim": 40, "engram_compressed_vocab_size": 80,
  "num_nextn_predict_layers": 2, "dspark_block_size": 5, "dspark_noise_token_id": 7,
  "dspark_markov_rank": 12, "dspark_target_layer_ids": [2, 3], "dspark_n_routed_experts": 3,
  "dspark_num_experts_per_tok": 1})";

// Of two equal keys, the later counts.
inline std::string with_changes(std::string config, const std::string& changes) {
  if (changes == "{}") return config;
  config.back() = ',';
  return config + changes.substr(1);
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = testing::TempDir() + "abyssal-XXXXXX";
    path_ = mkdtemp(name.data());
  }
  ~TemporaryFolder() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }

  void write(const std::string& name, const std::string& contents) const {
    std::filesystem::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name) << contents;
  }

 private:
  std::filesystem::path path_;
};

template <typename Action>
testing::AssertionResult fails_with(const std::string& cause, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string(error.what()).find(cause) != std::string::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message was: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace abyssal
