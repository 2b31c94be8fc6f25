#include "model/moe.h"

namespace abyssal {
namespace {

void run_mlp(const Pass& pass, Tensor x, const Mlp& mlp, Tensor out) {
  pass.in_chunks(x.rows, [&](int first, int rows) {
    pass.ops.mlp(x.slice_rows(first, rows), mlp, out.slice_rows(first, rows));
  });
}

}  // namespace

void DenseMlp::forward(const Pass& pass, const Norm& input, Tensor out) {
  pass.ops.add_and_norm(input);
  run_mlp(pass, input.out, mlp_, out);
}

MixtureOfExperts::MixtureOfExperts(const ModelConfig& config, int layer, const Loader& weights)
    : router_spec_(config.moe.router),
      experts_per_token_(config.moe_of(layer).experts_per_token),
      held_(config.shard.of_experts(config.moe_of(layer).experts)),
      on_disk_(weights.experts_on_disk(layer)),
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

ExpertWork MixtureOfExperts::route(const Pass& pass, const Norm& input) const {
  const Tensor x = input.out;
  const Activations& activations = pass.activations;
  // A drafter's layer may have fewer experts than there is room for.
  const auto narrowed = [&]<typename T>(View<T> room, int width) {
    return View<T>::contiguous(room.data, x.rows, width);
  };
  const auto routing_of = [&](int first, int rows) {
    return Routing{
        narrowed(activations.routing.experts, experts_per_token_).slice_rows(first, rows),
        narrowed(activations.routing.weights, experts_per_token_).slice_rows(first, rows)};
  };
  pass.in_chunks(x.rows, [&](int first, int rows) {
    const Tensor logits =
        narrowed(activations.router_logits, router_->layout().rows).first_rows(rows);
    pass.ops.norm_and_linear(input.slice_rows(first, rows), *router_, logits);
    if (const IndexTensor table = token_experts_.view(); table.width > 0) {
      pass.ops.route_by_token(logits, table, pass.tokens.slice_rows(first, rows), router_spec_,
                              routing_of(first, rows));
    } else {
      pass.ops.route(logits, router_bias_.view(), router_spec_, routing_of(first, rows));
    }
  });
  return {x, routing_of(0, x.rows), routed_, nullptr, directory_.get(), held_.first, on_disk_};
}

void MixtureOfExperts::forward(const Pass& pass, const Norm& input, Tensor out) {
  const Tensor x = input.out;
  Operations& ops = pass.ops;
  ExpertWork work = route(pass, input);
  if (runner_ == nullptr) {  // The shared expert joins the routed ones' task list.
    if (shared_) work.shared = &*shared_;
    const int step = on_disk_ != nullptr ? x.rows : pass.expert_rows;
    for (int first = 0; first < x.rows; first += step) {
      const ExpertWork own = work.slice_rows(first, std::min(step, x.rows - first));
      ops.begin_experts(own);
      ops.finish_experts(own, out.slice_rows(first, own.x.rows));
    }
  } else {  // It runs here while they run elsewhere.
    const Tensor shared = pass.activations.shared.first_rows(x.rows);
    runner_->begin_experts(work);
    if (shared_) run_mlp(pass, x, *shared_, shared);
    runner_->finish_experts(work, out);
    if (shared_) ops.add(shared, 1, out);
  }
}

}  // namespace abyssal
