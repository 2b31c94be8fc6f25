#include "backend/backend.h"

namespace abyssal {

void Backend::mlp(Tensor x, const Mlp& weights, Tensor out) {
  const Owned<float> gate(*this, x.rows, weights.gate->layout().rows);
  const Owned<float> up(*this, x.rows, weights.up->layout().rows);
  linear(x, *weights.gate, gate.view());
  linear(x, *weights.up, up.view());
  silu_multiply(gate.view(), up.view());
  linear(gate.view(), *weights.down, out);
}

void Backend::begin_experts(const ExpertWork& /*work*/) {}

void Backend::finish_experts(const ExpertWork& work, Tensor out) {
  const std::vector<int32_t> experts = abyssal::download(*this, work.routing.experts);
  const std::vector<float> weights = abyssal::download(*this, work.routing.weights);
  const std::vector<float> zeros(out.width);
  const Owned<float> term(*this, 1, out.width);
  for (int row = 0, choice = 0; row < out.rows; ++row) {
    const Tensor x = work.x.slice_rows(row, 1);
    const Tensor sum = out.slice_rows(row, 1);
    if (work.shared != nullptr) {
      mlp(x, *work.shared, sum);
    } else {
      abyssal::upload(*this, zeros, sum);
    }
    for (int slot = 0; slot < work.routing.experts.width; ++slot, ++choice) {
      mlp(x, work.routed[experts[choice]], term.view());
      add(term.view(), weights[choice], sum);
    }
  }
}

}  // namespace abyssal
