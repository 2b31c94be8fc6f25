#include "model/weight_table.h"

#include <span>

#include "model/attention/kind.h"

namespace abyssal {
namespace {

void add_mlp(const WeightScope& scope, Role role, int hidden, int width, int expert = 0) {
  const ShardAxis axis = role == Role::kRoutedExpert ? ShardAxis::kExpertWidth : ShardAxis::kWidth;
  scope.add_input("gate", role, {{"gate_proj.weight", width, hidden, axis}}).expert = expert;
  scope.add_input("up", role, {{"up_proj.weight", width, hidden, axis}}).expert = expert;
  scope.add("down", role, {{"down_proj.weight", hidden, width}}, axis).expert = expert;
}

void add_moe(const WeightScope& scope, const MoeConfig& moe, int hidden) {
  scope.add("router", Role::kRouter, {{"gate.weight", moe.experts, hidden}});
  if (moe.router_bias) scope.vector("router_bias", "gate.e_score_correction_bias", moe.experts);
  if (moe.shared_width > 0)
    add_mlp(scope.within("shared", "shared_experts"), Role::kMlp, hidden, moe.shared_width);
  for (int expert = 0; expert < moe.experts; ++expert) {
    const std::string name = "experts." + std::to_string(expert);
    add_mlp(scope.within(name, name), Role::kRoutedExpert, hidden, moe.expert_width, expert);
  }
}

void add_layer(const WeightScope& layer, const ModelConfig& config, int index) {
  const int hidden = config.hidden_size;
  layer.normed("attention_norm", "input_layernorm.weight", hidden, [&] {
    config.attention->add_weights(layer.within("attention", "self_attn"), index);
  });
  const WeightScope mlp = layer.within("mlp", "mlp");
  const std::string mlp_norm = "post_attention_layernorm.weight";
  if (config.is_moe(index)) {
    layer.vector("mlp_norm", mlp_norm, hidden);
    add_moe(mlp, config.moe, hidden);
  } else {
    layer.normed("mlp_norm", mlp_norm, hidden,
                 [&] { add_mlp(mlp, Role::kMlp, hidden, config.dense_width); });
  }
}

// Some checkpoints repeat the embedding and the head here. The model's own are used.
void add_draft_layer(const WeightScope& layer, const ModelConfig& config) {
  const int hidden = config.hidden_size;
  layer.vector("embedding_norm", "enorm.weight", hidden);
  layer.vector("state_norm", "hnorm.weight", hidden);
  layer.add("join", Role::kDraftJoin, {{"eh_proj.weight", hidden, 2 * hidden}}, ShardAxis::kWidth);
  add_layer(layer, config, config.layers());
  layer.vector("norm", "shared_head.norm.weight", hidden);
}

}  // namespace

std::vector<WeightSpec> weight_table(const ModelConfig& config) {
  std::vector<WeightSpec> table;
  const WeightScope top(table);
  const int hidden = config.hidden_size;
  top.add("embedding", Role::kEmbedding,
          {{"model.embed_tokens.weight", config.vocab_size, hidden, ShardAxis::kWidth}});
  for (int index = 0; index < config.layers(); ++index) {
    const std::string name = "layers." + std::to_string(index);
    add_layer(top.within(name, "model." + name).in_layer(index), config, index);
  }
  top.vector("norm", "model.norm.weight", hidden);
  if (!config.tied_head)
    top.add("head", Role::kHead,
            {{"lm_head.weight", config.vocab_size, hidden, ShardAxis::kWidth}});
  if (config.draft_layer) {
    const size_t first = table.size();
    const std::string on_disk = "model.layers." + std::to_string(config.layers());
    add_draft_layer(top.within("draft", on_disk).in_layer(config.layers()), config);
    for (WeightSpec& spec : std::span(table).subspan(first)) spec.draft = true;
  }
  return table;
}

}  // namespace abyssal
