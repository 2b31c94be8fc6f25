#include "model/attention/mla/config.h"

#include "checkpoint/json.h"

namespace abyssal {
namespace {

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

}  // namespace

MlaConfig read_mla_config(const Fields& fields, const ModelConfig& model) {
  fields.refuse_flag("attention_bias");
  MlaConfig config;
  config.layers = model.layers();
  config.hidden_size = model.hidden_size;
  config.heads = fields.integer("num_attention_heads", 1, kMaxHeads);
  config.query_rank = fields.integer("q_lora_rank", 0, kMaxHidden, 0);
  config.latent_rank = fields.integer("kv_lora_rank", 1, kMaxHeadWidth);
  config.content_width = fields.integer("qk_nope_head_dim", 1, kMaxHeadWidth);
  config.value_width = fields.integer("v_head_dim", 1, kMaxHeadWidth);
  config.split_latent_up = fields.has("gguf") && fields.object("gguf").flag("split_kv_b");
  const int rotary_width = read_rotary_width(fields, "qk_rope_head_dim");
  const bool interleaved = fields.flag("rope_interleave", true);
  config.rope = read_rope(fields, model, rotary_width,
                          interleaved ? RopeLayout::kInterleaved : RopeLayout::kHalfSplit);
  return config;
}

IndexerConfig read_indexer_config(const Fields& fields, const MlaConfig& mla) {
  if (mla.query_rank == 0) fields.reject("q_lora_rank", "the indexer needs one");
  IndexerConfig indexer;
  indexer.top_k = fields.integer("index_topk", 1, kMaxWidth, 2048);
  indexer.heads = fields.integer("index_n_heads", 1, kMaxIndexHeads);
  indexer.width = fields.integer("index_head_dim", mla.rope.width, kMaxHeadWidth);
  if (fields.flag("indexer_rope_interleave")) indexer.rope_layout = RopeLayout::kInterleaved;
  for (int layer = 0; layer < mla.layers; ++layer)
    indexer.in_layer.push_back(has_own_indexer(fields, layer));
  return indexer;
}

}  // namespace abyssal
