#include "model/moe.h"

namespace abyssal {

MixtureOfExperts::MixtureOfExperts(const ModelConfig& config, int layer, const Loader& weights)
    : router_spec_(config.moe.router),
      held_(config.shard.of_experts(config.moe.experts)),
      router_(weights.precise_matrix("router")) {
  const MoeConfig& moe = config.moe;
  if (layer < moe.hashed_layers) {
    token_experts_ = weights.indices("token_experts", moe.experts);
  } else {
    router_bias_ = weights.vector_if(moe.router_bias, "router_bias");
  }
  const auto expert = [&](int number) {
    return weights.within("experts." + std::to_string(number));
  };
  runner_ = expert(held_.first).expert_runner();
  for (int number = held_.first; number < held_.end(); ++number)
    routed_.push_back(expert(number).mlp(moe.swiglu_limit, runner_));
  if (runner_ == nullptr) directory_ = weights.device().list_experts(routed_);
  if (moe.shared_width > 0) shared_ = weights.within("shared").mlp(moe.swiglu_limit);
}

void MixtureOfExperts::forward(const Pass& pass, Tensor x, Tensor out) {
  Operations& ops = pass.ops;
  const Activations& activations = pass.activations;
  const Tensor logits = activations.router_logits.first_rows(x.rows);
  const Routing routing{activations.routing.experts.first_rows(x.rows),
                        activations.routing.weights.first_rows(x.rows)};
  ops.linear(x, *router_, logits);
  if (const IndexTensor table = token_experts_.view(); table.width > 0) {
    ops.route_by_token(logits, table, pass.tokens.first_rows(x.rows), router_spec_, routing);
  } else {
    ops.route(logits, router_bias_.view(), router_spec_, routing);
  }

  ExpertWork work{x, routing, routed_, nullptr, directory_.get(), held_.first};
  if (runner_ == nullptr) {  // The shared expert joins the routed ones' task list.
    if (shared_) work.shared = &*shared_;
    ops.begin_experts(work);
    ops.finish_experts(work, out);
  } else {  // It runs here while they run elsewhere.
    const Tensor shared = activations.shared.first_rows(x.rows);
    runner_->begin_experts(work);
    if (shared_) ops.mlp(x, *shared_, shared);
    runner_->finish_experts(work, out);
    if (shared_) ops.add(shared, 1, out);
  }
}

}  // namespace abyssal
