#include "model/moe_config.h"

#include <algorithm>

#include "checkpoint/json.h"

namespace abyssal {
namespace {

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

void read_experts(const Fields& fields, ModelConfig& config) {
  const int layers = config.moe_layers();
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
  router.scoring = static_cast<RouterSpec::Scoring>(
      fields.choice("scoring_func", {"softmax", "sigmoid", "sqrtsoftplus"}));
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

// DeepSeek gives a count, and transformers saves a list.
int read_hashed_layers(const Fields& fields, int layers) {
  if (!fields.has("mlp_layer_types"))
    return std::min(fields.integer("num_hash_layers", 0, INT32_MAX), layers);
  std::vector<std::string> types = fields.texts("mlp_layer_types");
  types.resize(layers);
  const auto rest =
      std::ranges::find_if(types, [](const auto& type) { return type != "hash_moe"; });
  if (std::count(rest, types.end(), "moe") != types.end() - rest)
    fields.reject("mlp_layer_types",
                  "must say 'hash_moe' for the first layers and 'moe' for the rest");
  return static_cast<int>(rest - types.begin());
}

}  // namespace

void read_moe(const Fields& fields, ModelConfig& config) {
  if (!fields.has("n_routed_experts")) return;
  read_moe_layers(fields, config.layer_is_moe);
  if (config.moe_layers() > 0) read_experts(fields, config);
}

void read_v4_experts(const Fields& fields, ModelConfig& config) {
  // Its implementations ignore these keys, so any other value would have no agreed meaning.
  fields.choice("topk_method", {"noaux_tc"});
  fields.choice("scoring_func", {"sqrtsoftplus", "sigmoid"});
  fields.integer("n_group", 1, 1, 1);
  if (!fields.flag("norm_topk_prob")) fields.reject("norm_topk_prob", "must be true");

  config.layer_is_moe.assign(config.layers(), true);
  read_experts(fields, config);
  config.moe.trained_in_fp4 = true;
  config.moe.hashed_layers = read_hashed_layers(fields, config.layers());
  config.moe.swiglu_limit = static_cast<float>(fields.number("swiglu_limit", 1e-6, 1e30));
}

}  // namespace abyssal
