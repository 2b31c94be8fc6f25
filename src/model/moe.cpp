#include "model/moe.h"

namespace abyssal {

MixtureOfExperts::MixtureOfExperts(const ModelConfig& config, const Loader& weights,
                                   ExpertRunner& runner)
    : router_spec_(config.moe.router),
      held_(config.portion.of_experts(config.moe.experts)),
      runner_(runner),
      router_(weights.precise_matrix("router")),
      router_bias_(weights.vector_if(config.moe.router_bias, "router_bias")) {
  const Loader experts = weights.within("experts");
  for (int expert = held_.first; expert < held_.end(); ++expert) {
    routed_.push_back(experts.within(std::to_string(expert)).mlp(runner));
  }
  directory_ = runner.list_experts(routed_);
  if (config.moe.shared_width > 0) shared_ = weights.within("shared").mlp();
}

void MixtureOfExperts::forward(const Pass& pass, Tensor x, Tensor out) {
  Backend& backend = pass.backend;
  const Activations& activations = pass.activations;
  const Tensor logits = activations.router_logits.first_rows(x.rows);
  const Routing routing{activations.routing.experts.first_rows(x.rows),
                        activations.routing.weights.first_rows(x.rows)};
  backend.linear(x, *router_, logits);
  backend.route(logits, router_bias_.view(), router_spec_, routing);

  // The shared expert joins the routed ones' task list, or runs here while they run elsewhere.
  const bool apart = shared_ && &runner_ != &backend;
  const ExpertWork work{
      x, routing, routed_, shared_ && !apart ? &*shared_ : nullptr, directory_.get(), held_.first};
  const Tensor shared = activations.shared.first_rows(x.rows);
  runner_.begin_experts(work);
  if (apart) backend.mlp(x, *shared_, shared);
  runner_.finish_experts(work, out);
  if (apart) backend.add(shared, 1, out);
}

}  // namespace abyssal
