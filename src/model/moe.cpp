#include "model/moe.h"

namespace abyssal {

void DenseMlp::forward(const Pass& pass, const Norm& input, Tensor out) {
  pass.ops.add_and_norm(input);
  pass.in_chunks(out.rows, [&](int first, int rows) {
    pass.ops.mlp(input.out.slice_rows(first, rows), mlp_, out.slice_rows(first, rows));
  });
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
  is_for_cpu_ = expert(held_.first).is_for_cpu();
  is_offloaded_ = is_for_cpu_ && weights.device().capabilities().offloads;
  for (int number = held_.first; number < held_.end(); ++number)
    routed_.push_back(expert(number).mlp(moe.swiglu_limit, is_for_cpu_));
  directory_ = weights.device().list_experts(routed_);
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
  return {x,
          routing_of(0, x.rows),
          routed_,
          shared_ ? &*shared_ : nullptr,
          directory_.get(),
          held_.first,
          on_disk_,
          is_offloaded_};
}

// A long batch is for reading each expert once, from RAM or from disk.
void MixtureOfExperts::forward(const Pass& pass, const Norm& input, Tensor out) {
  const ExpertWork work = route(pass, input);
  const int step = is_for_cpu_ ? out.rows : pass.chunk_rows;
  for (int first = 0; first < out.rows; first += step) {
    const ExpertWork own = work.slice_rows(first, std::min(step, out.rows - first));
    pass.ops.begin_experts(own);
    pass.ops.finish_experts(own, out.slice_rows(first, own.x.rows));
  }
}

}  // namespace abyssal
