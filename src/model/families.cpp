// The table of model families, and the only place outside model/attention that names a kind of it.
#include "model/attention/compressed/compressed.h"
#include "model/attention/gqa.h"
#include "model/attention/mla/mla.h"
#include "model/moe_config.h"
#include "model/v4_layers.h"

namespace abyssal {
namespace {

constexpr TensorNames kUsualNames = {
    .embedding = "model.embed_tokens",
    .layers = "model.layers",
    .norm = "model.norm",
    .head = "lm_head",
    .attention_norm = "input_layernorm",
    .attention = "self_attn",
    .mlp_norm = "post_attention_layernorm",
    .mlp = "mlp",
    .router_bias = "gate.e_score_correction_bias",
    .gate = "gate_proj",
    .up = "up_proj",
    .down = "down_proj",
    .draft_layer = "",
    .draft_norm = "shared_head.norm",
};

constexpr TensorNames kV4Names = {
    .embedding = "embed",
    .layers = "layers",
    .norm = "norm",
    .head = "head",
    .attention_norm = "attn_norm",
    .attention = "attn",
    .mlp_norm = "ffn_norm",
    .mlp = "ffn",
    .router_bias = "gate.bias",
    .gate = "w1",
    .up = "w3",
    .down = "w2",
    .draft_layer = "mtp.0",
    .draft_norm = "norm",
    .markov_embedding = "markov_head.markov_w1",
    .markov_head = "markov_head.markov_w2",
};

constexpr TensorNames kV41Names = [] {
  TensorNames names = kV4Names;
  names.markov_embedding = "markov_head.embed";
  names.markov_head = "markov_head.head";
  return names;
}();

}  // namespace

const TensorNames& usual_tensor_names() { return kUsualNames; }

// The defaults are transformers', and V4.1's are its first release's.
const std::vector<Family>& published_families() {
  constexpr std::string_view kMla = R"({"kv_lora_rank": 512, "q_lora_rank": 1536,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "index_head_dim": 128})";
  constexpr std::string_view kV3 = R"({"max_position_embeddings": 4096, "first_k_dense_replace": 3,
    "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1, "n_group": 8,
    "topk_group": 4, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": true,
    "routed_scaling_factor": 2.5})";
  constexpr std::string_view kV4 = R"({"head_dim": 512, "max_position_embeddings": 1048576,
    "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
    "compress_rope_theta": 160000, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
    "n_routed_experts": 256, "num_experts_per_tok": 6, "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": true,
    "routed_scaling_factor": 1.5, "num_hash_layers": 3, "swiglu_limit": 10, "hc_mult": 4,
    "hc_sinkhorn_iters": 20, "hc_eps": 1e-6})";

  // clang-format off
  static const std::vector<Family> families = {
    {"deepseek_v2", read_mla, read_moe, {kMla, R"({"max_position_embeddings": 2048,
      "n_routed_experts": 64, "n_shared_experts": 2, "scoring_func": "softmax",
      "topk_method": "greedy"})"}},
    {"deepseek_v3", read_mla, read_moe, {kMla, kV3}},
    {"deepseek_v32", read_sparse_mla, read_moe, {kMla, kV3, R"({"max_position_embeddings": 163840,
      "index_n_heads": 64})"}},
    {"deepseek_v4", read_compressed_attention, read_v4_layers, {kV4}, &kV4Names},
    {"deepseek_v41", read_shared_compressed_attention, read_v41_layers, {kV4, R"({"q_lora_rank": 1280,
      "rms_norm_eps": 1e-20, "index_n_heads": 32, "n_routed_experts": 384, "num_hash_layers": 0,
      "candidate_topk_blocks": 2048, "candidate_block_size": 8, "engram_max_ngram_size": 4,
      "engram_n_heads": 8, "engram_head_dim": 256, "engram_pad_token_id": 2})"}, &kV41Names},
    {"glm_moe_dsa", read_sparse_mla, read_moe, {kMla, kV3, R"({"max_position_embeddings": 202752,
      "rms_norm_eps": 1e-5, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256,
      "n_group": 1, "topk_group": 1, "index_n_heads": 32, "indexer_rope_interleave": true})"}},
    {"kimi_k2", read_mla, read_moe, {kMla, kV3}},
    {"glm4_moe_lite", read_mla, read_moe, {kMla, R"({"max_position_embeddings": 202752,
      "rms_norm_eps": 1e-5, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
      "first_k_dense_replace": 1, "n_routed_experts": 64, "num_experts_per_tok": 4,
      "n_shared_experts": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
      "norm_topk_prob": true, "routed_scaling_factor": 1.8})"}},
    {"youtu", read_mla, nullptr, {kMla, R"({"max_position_embeddings": 131072,
      "tie_word_embeddings": true})"}},
    {"llama", read_gqa, nullptr, {R"({"max_position_embeddings": 2048})"}},
    {"qwen2", read_qwen2_gqa, nullptr, {R"({"max_position_embeddings": 32768})"}},
    {"qwen3", read_qwen3_gqa, nullptr, {R"({"max_position_embeddings": 32768, "head_dim": 128})"}},
  };
  // clang-format on
  return families;
}

}  // namespace abyssal
