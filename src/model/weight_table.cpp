#include "model/weight_table.h"

#include <span>

#include "core/error.h"
#include "model/engram/engram.h"

namespace abyssal {
namespace {

std::string weight_of(std::string_view module) { return std::string(module) + ".weight"; }

void add_mlp(const WeightScope& scope, const ModelConfig& config, Role role, int width,
             int expert = 0) {
  const TensorNames& names = *config.names;
  const int hidden = config.hidden_size;
  const bool routed = role == Role::kRoutedExpert;
  const ShardAxis axis = routed ? ShardAxis::kExpertWidth : ShardAxis::kWidth;
  const auto mark = [&](WeightSpec& spec) {
    spec.expert = expert;
    spec.keeps_fp4 = routed && config.moe.trained_in_fp4;
  };
  mark(scope.add_input("gate", role, {{weight_of(names.gate), width, hidden, axis}}));
  mark(scope.add_input("up", role, {{weight_of(names.up), width, hidden, axis}}));
  mark(scope.add("down", role, {{weight_of(names.down), hidden, width}}, axis));
}

void add_moe(const WeightScope& scope, const ModelConfig& config, int layer) {
  const MoeConfig moe = config.moe_of(layer);
  scope.add("router", Role::kRouter, {{"gate.weight", moe.experts, config.hidden_size}});
  if (layer < moe.hashed_layers) {
    scope.table("token_experts", {"gate.tid2eid", config.vocab_size, moe.experts_per_token,
                                  ShardAxis::kNone, moe.experts});
  } else if (moe.router_bias) {
    scope.vector("router_bias", std::string(config.names->router_bias), moe.experts);
  }
  if (moe.shared_width > 0)
    add_mlp(scope.within("shared", "shared_experts"), config, Role::kMlp, moe.shared_width);
  for (int expert = 0; expert < moe.experts; ++expert) {
    const std::string name = "experts." + std::to_string(expert);
    add_mlp(scope.within(name, name), config, Role::kRoutedExpert, moe.expert_width, expert);
  }
}

// The hyper-connections of a branch, or with an empty name those that the output head reads.
void add_streams(const WeightScope& scope, const ModelConfig& config, const std::string& name,
                 const std::string& on_disk) {
  if (!config.has_streams() || (name.empty() && config.shifted_reads)) return;
  const int width = name.empty() ? config.residual.streams : config.residual.mix_width();
  scope.table(name + "mix", {on_disk + "_fn", width, config.stream_width()});
  scope.vector(name + "mix_scale", on_disk + "_scale", name.empty() ? 1 : 3);
  scope.vector(name + "mix_base", on_disk + "_base", width);
}

void add_layer(const WeightScope& layer, const ModelConfig& config, int index) {
  const TensorNames& names = *config.names;
  const int hidden = config.hidden_size;
  add_streams(layer, config, "attention_", "hc_attn");
  const auto add_attention = [&] {
    config.attention->add_weights(layer.within("attention", std::string(names.attention)), index);
  };
  if (index >= config.layers() && config.dspark) {  // Its attention has inputs that skip the norm.
    layer.vector("attention_norm", weight_of(names.attention_norm), hidden);
    add_attention();
  } else {
    layer.normed("attention_norm", weight_of(names.attention_norm), hidden, add_attention);
  }
  add_streams(layer, config, "mlp_", "hc_ffn");
  const WeightScope mlp = layer.within("mlp", std::string(names.mlp));
  if (config.is_moe(index)) {
    layer.vector("mlp_norm", weight_of(names.mlp_norm), hidden);
    add_moe(mlp, config, index);
  } else {
    layer.normed("mlp_norm", weight_of(names.mlp_norm), hidden,
                 [&] { add_mlp(mlp, config, Role::kMlp, config.dense_width); });
  }
}

// Some checkpoints repeat the embedding and the head here. The model's own are used.
void add_draft_layer(const WeightScope& layer, const ModelConfig& config) {
  const int hidden = config.hidden_size;
  const auto add_join = [&](const char* name, const char* tensor, int columns) {
    layer.add(name, Role::kDraftJoin, {{tensor, hidden, columns}}, ShardAxis::kWidth);
  };
  layer.vector("embedding_norm", "enorm.weight", hidden);
  layer.vector("state_norm", "hnorm.weight", hidden);
  if (config.has_streams()) {
    add_join("join", "h_proj.weight", hidden);
    add_join("embedding_join", "e_proj.weight", hidden);
  } else {
    add_join("join", "eh_proj.weight", 2 * hidden);
  }
  add_layer(layer, config, config.layers());
  add_streams(layer, config, "", "hc_head");
  layer.vector("norm", weight_of(config.names->draft_norm), hidden);
}

void add_dspark(const WeightScope& top, const ModelConfig& config) {
  const DsparkConfig& dspark = *config.dspark;
  const TensorNames& names = *config.names;
  const int hidden = config.hidden_size;
  for (int stage = 0; stage < dspark.layers; ++stage) {
    const int index = config.layers() + stage;
    const WeightScope layer =
        top.within(concat("draft.", stage), concat("mtp.", stage)).in_layer(index);
    if (stage == 0) {
      const int tapped = static_cast<int>(dspark.taps.size()) * hidden;
      layer.add("join", Role::kDraftJoin, {{"main_proj.weight", hidden, tapped}},
                ShardAxis::kWidth);
      layer.vector("state_norm", "main_norm.weight", hidden);
    }
    add_layer(layer, config, index);
    if (stage + 1 < dspark.layers) continue;
    add_streams(layer, config, "", "hc_head");
    layer.vector("norm", weight_of(names.draft_norm), hidden);
    layer.add("markov_embedding", Role::kEmbedding,
              {{weight_of(names.markov_embedding), config.vocab_size, dspark.markov_rank}});
    layer.add("markov_head", Role::kDraftJoin,
              {{weight_of(names.markov_head), config.vocab_size, dspark.markov_rank}});
  }
}

}  // namespace

std::vector<WeightSpec> weight_table(const ModelConfig& config) {
  std::vector<WeightSpec> table;
  const WeightScope top(table);
  const TensorNames& names = *config.names;
  const auto by_token = [&](std::string_view module) {
    return Part{weight_of(module), config.vocab_size, config.hidden_size, ShardAxis::kWidth};
  };
  const auto numbered = [&](int layer) { return concat(names.layers, '.', layer); };

  top.add("embedding", Role::kEmbedding, {by_token(names.embedding)});
  const EngramConfig& engram = config.engram;
  if (!engram.layers.empty())
    top.table("token_classes",
              {kTokenClasses, config.vocab_size, 1, ShardAxis::kNone, engram.classes});
  for (int index = 0, tables = 0; index < config.layers(); ++index) {
    const WeightScope layer = top.within(concat("layers.", index), numbered(index)).in_layer(index);
    if (std::ranges::count(engram.layers, index) > 0) Engram::add_weights(layer, config, tables++);
    add_layer(layer, config, index);
  }
  add_streams(top, config, "", "hc_head");
  top.vector("norm", weight_of(names.norm), config.hidden_size);
  if (!config.tied_head) top.add("head", Role::kHead, {by_token(names.head)});
  const size_t first = table.size();
  if (config.uses_dspark()) add_dspark(top, config);
  if (config.uses_mtp()) {
    const std::string on_disk =
        names.draft_layer.empty() ? numbered(config.layers()) : std::string(names.draft_layer);
    add_draft_layer(top.within("draft", on_disk).in_layer(config.layers()), config);
  }
  for (WeightSpec& spec : std::span(table).subspan(first)) spec.draft = true;
  return table;
}

}  // namespace abyssal
